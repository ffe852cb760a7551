"""Repeats recorded calls of the CPU kernels in a process without PyTorch, which a sanitizer can be loaded into."""

import ctypes
import pickle
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, sys.argv[1])
kernels = import_module("ops")
library, libc = ctypes.CDLL(kernels.__file__), ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
kernels.connect({False: False, True: True}, lambda: 3, ctypes.cast(library.fork_threads, ctypes.c_void_p).value)
calls = pickle.loads(Path(sys.argv[1], "calls").read_bytes())


def tensor(addresses, key, offset, is_bfloat16, shape, strides):
    methods = {"data_ptr": lambda: addresses[key] + offset, "stride": lambda: strides, "is_neg": lambda: False}
    return SimpleNamespace(dtype=is_bfloat16, shape=shape, **methods)


for kernel, storages, arguments in calls:
    addresses = {key: ctypes.memmove(libc.malloc(len(data)), data, len(data)) for key, data in storages.items()}
    getattr(kernels, kernel)(*(tensor(addresses, *value) if isinstance(value, tuple) else value for value in arguments))
    for address in addresses.values():
        libc.free(ctypes.c_void_p(address))
print(len(calls), ctypes.c_int.in_dll(library, "forks").value)
