"""Repeats recorded calls of the CPU kernels in a process without PyTorch, which a sanitizer can be loaded into."""

import ctypes
import pickle
import struct
import sys
from pathlib import Path

library, libc = ctypes.CDLL(sys.argv[1]), ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
pool = struct.pack("Pq", ctypes.cast(library.fork_threads, ctypes.c_void_p).value, 3)
calls = pickle.loads(Path(sys.argv[2]).read_bytes())

for kernel, storages, arguments in calls:
    addresses = {key: ctypes.memmove(libc.malloc(len(data)), data, len(data)) for key, data in storages.items()}
    passed = []
    for value in arguments:
        if isinstance(value, tuple):
            key, offset, description = value
            value = struct.pack("P", addresses[key] + offset) + description
        passed.append(value)
    function = ctypes.CFUNCTYPE(ctypes.c_bool)((kernel, library))
    assert function(pool, *passed)
    for address in addresses.values():
        libc.free(ctypes.c_void_p(address))
print(len(calls), ctypes.c_int.in_dll(library, "forks").value)
