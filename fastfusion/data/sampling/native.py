"""The bridge to the extension: where a store lives, and checked calls on it."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from fastfusion.data import _native
from fastfusion.data.core.limits import MAX_FRAMES
from fastfusion.data.core.store import ClipStore
from fastfusion.settings import check_range

Indices = Sequence[int] | np.ndarray | Tensor
Key = Sequence[int] | Tensor | None
Device = torch.device | str

_CPU = torch.device("cpu")
_PRECISIONS = (torch.float32, torch.bfloat16, torch.float16)  # in the order of the extension's enum
_OUTPUT_AXES = "BSCTVP"  # in the order of its strides
_UPLOAD_BYTES = 64 << 20


def _resolved(device: Device) -> torch.device:
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return _CPU if device.type == "cpu" else device


def _runs_on(device: torch.device) -> bool:
    """Whether the extension has CUDA code that this device and its driver can run."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return _native.cuda_ready(device.index)


class _Launch:
    """One call of the extension, which runs on `home` and delivers its result on `device`."""

    def __init__(
        self, home: torch.device, device: torch.device, shape: Sequence[int], dtype: torch.dtype, out: Tensor | None
    ) -> None:
        if out is None:
            out = torch.empty(shape, dtype=dtype, device=device)
        elif (out.shape, out.dtype, out.device) != (tuple(shape), dtype, device):
            raise ValueError(
                f"out must be {dtype} {list(shape)} on {device}, not {out.dtype} {list(out.shape)} on {out.device}"
            )
        self._home, self._out = home, out
        # PyTorch does not reuse pinned memory until the copy from it has run, so the host may work ahead of the GPU.
        self.target = out if home == device else torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")
        self.place = (home.index, torch.cuda.current_stream(home).cuda_stream) if home.type == "cuda" else None
        self.guard = torch.cuda.device(home) if self.place else nullcontext()
        self._arguments: list[Tensor] = []

    def address(self, name: str, value: Indices | None, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
        """Moves an argument to where the extension runs, and keeps it alive. None is the null pointer."""
        if value is None:
            return 0
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        wrong_kind = tensor.is_floating_point() != dtype.is_floating_point or tensor.dtype == torch.bool
        if tensor.shape != shape or (wrong_kind and tensor.numel()):
            raise ValueError(f"{name} must be {dtype} {list(shape)}, not {tensor.dtype} {list(tensor.shape)}")
        self._arguments.append(tensor.to(self._home, dtype, non_blocking=self.place is not None).contiguous())
        return self._arguments[-1].data_ptr()

    def result(self) -> Tensor:
        if self.target is self._out:
            torch.autograd.graph.increment_version(self._out)
            return self._out
        return self._out.copy_(self.target, non_blocking=self._out.is_cuda)


class PlacedStore:
    """A store where the extension will read it: on the GPU if it fits, else where it already is."""

    def __init__(self, store: ClipStore, device: Device, dtype: torch.dtype, resident: bool | None) -> None:
        if dtype not in _PRECISIONS:
            raise ValueError(f"dtype must be float32, bfloat16 or float16, not {dtype}")
        self.store, self.device, self.dtype = store, _resolved(device), dtype
        possible = _runs_on(self.device)
        if resident and not possible and self.device != _CPU:
            raise RuntimeError(f"the extension has no code for {self.device}; reinstall fastfusion where nvcc exists")
        if resident is None:
            resident = possible and store.nbytes < torch.cuda.mem_get_info(self.device)[0] / 2
        self.on_gpu = possible and resident
        self.home = self.device if self.on_gpu else _CPU
        self._values = _upload(store.values, self.home) if self.on_gpu else store.values
        self._offsets = self.constant(store.offsets, torch.int64)
        self._frames = self.constant(store.frames, torch.int32)
        self._native = _native.Store(
            values=self._values.data_ptr() if isinstance(self._values, Tensor) else self._values.ctypes.data,
            offsets=self._offsets.data_ptr(),
            frames=self._frames.data_ptr(),
            clips=len(store),
            joints=store.joints,
            channels=store.channels,
        )

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return PlacedStore, (self.store, self.device, self.dtype, self.on_gpu)  # addresses hold only in one process

    def constant(self, values: Sequence[float] | np.ndarray, dtype: torch.dtype) -> Tensor:
        return torch.tensor(np.array(values), dtype=dtype, device=self.home)

    def sample(
        self,
        settings: _native.SkeletonSettings | _native.InertialSettings,
        sizes: dict[str, int],
        indices: Indices,
        key: Key,
        out: Tensor | None,
        times: np.ndarray | Tensor | None = None,
        stride: int = 1,
    ) -> Tensor:
        """One launch. `sizes` gives the output's axes in order, each under its letter in "BSCTVP"."""
        size, steps = sizes["B"], sizes.get("S", 1)
        check_range("window", sizes["T"], 1, _native.MAX_RANDOM_FRAMES, whole=True)
        check_range("stride", stride, 1, MAX_FRAMES, whole=True)
        check_range("steps", steps, 1, _native.MAX_RANDOM_FRAMES, whole=True)
        if size and not (isinstance(indices, Tensor) and indices.is_cuda):
            numbers = np.asarray(indices)
            if numbers.min() < 0 or numbers.max() >= len(self.store):
                raise IndexError(f"indices must be from 0 to {len(self.store) - 1}")
        launch = _Launch(self.home, self.device, list(sizes.values()), self.dtype, out)
        with launch.guard:
            strides = dict(zip(sizes, launch.target.stride(), strict=True))
            batch = _native.Batch(
                indices=launch.address("indices", indices, torch.int64, (size,)),
                key=launch.address("key", key, torch.int64, (3,)),
                times=launch.address("times", times, torch.float32, (size, steps)),
                size=size,
                steps=steps,
                frames=sizes["T"],
                stride=stride,
                out=launch.target.data_ptr(),
                precision=_PRECISIONS.index(self.dtype),
                strides=[strides.get(axis, 0) for axis in _OUTPUT_AXES],
            )
            if size:
                _native.sample(self._native, batch, settings, launch.place)
            return launch.result()


def _upload(values: np.ndarray, device: torch.device) -> Tensor:
    """In pieces, so that a memory-mapped store is never copied whole into host memory."""
    flat = values.reshape(-1)
    uploaded, step = torch.empty(len(flat), dtype=torch.float32, device=device), _UPLOAD_BYTES // 4
    for start in range(0, len(flat), step):
        uploaded[start : start + step] = torch.from_numpy(np.array(flat[start : start + step]))
    return uploaded


def _draw(size: int, columns: int, key: Key, device: Device, out: Tensor | None, *, binned: bool) -> Tensor:
    device = _resolved(device)
    if out is not None and not out.is_contiguous():
        raise ValueError("out must be contiguous")
    launch = _Launch(device if _runs_on(device) else _CPU, device, (size, columns), torch.float32, out)
    with launch.guard:
        if size and columns:
            address = launch.address("key", key, torch.int64, (3,))
            _native.draw_uniform(address, size, columns, binned, launch.target.data_ptr(), launch.place)
        return launch.result()


def window_times(
    batch_size: int, steps: int = 8, key: Key = None, *, device: Device = "cpu", out: Tensor | None = None
) -> Tensor:
    """float32 [B, steps]: the relative times around which every modality's windows are cut.

    There is one in each of `steps` equal bins of [0, 1): at its centre, or with a key at a random place in it.
    CPUs and GPUs give the same bits.
    """
    return _draw(batch_size, steps, key, device, out, binned=True)


def uniform(batch_size: int, columns: int, key: Key, *, device: Device = "cpu", out: Tensor | None = None) -> Tensor:
    """float32 [B, columns] in [0, 1), for augmentations of your own; 0.5 without a key.

    Row b depends only on (seed, epoch, position + b), and is independent of the samplers' own draws.
    """
    return _draw(batch_size, columns, key, device, out, binned=False)
