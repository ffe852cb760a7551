"""Puts the emulator in place of the GPU's driver, so that Triton's compiler and launcher and our replay all run."""

import ctypes
import os
import subprocess
import tempfile
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.nvidia.compiler import CUDABackend
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher

from fastfusion import backend, use_backend
from fastfusion.kernels.runtime import launch, replay, tuned
from fastfusion.verify.offline import GPUS
from tests.ptx.emulator import launching
from tests.ptx.emulator.faults import StrayAccess
from tests.ptx.emulator.memory import GlobalMemory
from tests.ptx.emulator.syntax import parse

# Not Triton's usual cache, because these entries hold no machine code.
CACHE = Path(__file__).parents[3] / "build" / "ptx-cache"
_STREAM = 7
_SHARED_MEMORY_ATTRIBUTES = (81, 97)  # of a multiprocessor, and the most that a program may ask for


class _Configuration(ctypes.Structure):
    _fields_ = (("grid", ctypes.c_uint * 3), ("block", ctypes.c_uint * 3), ("shared_bytes", ctypes.c_uint))


_OnLoad = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
_OnLaunch = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(_Configuration), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)
_OnAttribute = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int)


@dataclass
class Emulation:
    """What ran inside `emulating`, by kernel name."""

    capability: int
    launched: Counter = field(default_factory=Counter)
    replayed: Counter = field(default_factory=Counter)


class _Driver(CudaDriver):
    """Each architecture is a device of its own, numbered by its capability, as Triton keeps kernels by device."""

    def __init__(self):
        self._modules, self._requests = [], []
        self._storages = weakref.WeakSet()
        self._callbacks = _OnLoad(self._load), _OnLaunch(self._request), _OnAttribute(self._attribute)
        _stub_library().call_back(*self._callbacks)
        super().__init__()
        self.emulation = None
        self.launcher_cls = self._launcher
        self.get_current_device = lambda: self.emulation.capability
        self.get_current_stream = lambda device: _STREAM
        self.get_device_capability = lambda device: divmod(device, 10)

    def _load(self, ptx):
        self._modules.append(ptx.decode())
        return len(self._modules)

    def _attribute(self, which, device):
        return GPUS[device].shared_memory if which in _SHARED_MEMORY_ATTRIBUTES else 1

    def _request(self, configuration, function, pointers):
        """Only notes the launch, as an exception could not pass through Triton's C code."""
        kernel, given = parse(self._modules[function - 1]), configuration.contents
        values = [
            int.from_bytes(ctypes.string_at(pointers[index], parameter.bits // 8), "little")
            for index, parameter in enumerate(kernel.parameters)
        ]
        self._requests.append((kernel, launching.Launch(tuple(given.grid), given.block[0], given.shared_bytes), values))
        return 0

    def _launcher(self, source, metadata):
        real = CudaLauncher(source, metadata)

        def launch_and_run(*arguments):
            real(*arguments)
            self._run(*self._requests.pop(), [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)])

        return launch_and_run

    def _run(self, kernel, shape, values, tensors):
        self.emulation.launched[kernel.name] += 1
        if not tensors:
            self.emulation.replayed[kernel.name] += 1
        memory, parameters, remaining = GlobalMemory(), {}, iter(tensors)
        for parameter, value in zip(kernel.parameters, values, strict=True):
            if parameter.is_pointer and value:
                # Tensors become pointers in their order. A replay passes bare addresses.
                tensor = next(x for x in remaining if x.data_ptr() == value) if tensors else self._storage_at(value)
                value = memory.pointer(parameter.name, value, tensor)
            parameters[parameter.name] = value
        launching.run(kernel, shape, memory, parameters)

    def data_ptr(self, tensor):
        """Stands in for the tensor's method, to learn which memory an address may mean."""
        self._storages.add(tensor.untyped_storage())
        return torch._C.TensorBase.data_ptr(tensor)

    def _storage_at(self, address):
        for storage in self._storages:
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                return torch.empty(0, dtype=torch.uint8).set_(storage)
        raise StrayAccess(f"a replay passes the address {address:#x}, where no tensor lives")


def _stub_library():
    torch.cuda.is_available()  # torch remembers the answer, and so never meets the stub
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:  # another process may have the last one open
        built, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("libcuda.c")
        subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{built.name}", "-o", built, source], check=True)
        library = built.replace(CACHE / built.name)
    os.environ.update(TRITON_LIBCUDA_PATH=str(CACHE), TRITON_CACHE_DIR=str(CACHE))
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


@cache
def _driver():
    assert not backend.interpreting(), "kernels that were defined for the interpreter cannot be compiled"
    # A real driver takes PTX in place of machine code too, and ptxas would double the time.
    CUDABackend.make_cubin = lambda self, ptx, *_: ptx.encode()
    triton.runtime.driver.set_active(driver := _Driver())
    return driver


@contextmanager
def emulating(capability):
    """Inside, operators run their compiled kernels on CPU tensors. It takes over Triton for the rest of the process."""
    driver = _driver()
    driver.emulation = Emulation(capability)
    with (
        mock.patch.object(launch, "assumed_gpu", GPUS[capability]),
        mock.patch.object(backend, "_obstacle", lambda x: None),
        mock.patch.object(replay, "_stream", lambda device: _STREAM),
        mock.patch.object(torch.Tensor, "data_ptr", lambda tensor: driver.data_ptr(tensor)),
        tuned.trying({}),  # forgets the replays and settings of another architecture
        use_backend("fused"),
    ):
        yield driver.emulation
