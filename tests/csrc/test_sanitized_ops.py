"""The CPU kernels under AddressSanitizer and ThreadSanitizer, on the calls that their launchers really make."""

import os
import pickle
import platform
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from fastfusion.ops import cpu
from fastfusion.ops.cpu import _native
from fastfusion.verify.calls import differentiate, draw_arguments, function
from tests.ops.cpu.cases import CPU, RANDOM, SHARED, THREADED

HERE = Path(__file__).parent
SOURCES = sorted(HERE.parents[1].glob("csrc/ops/*.cpp"))
CXX = os.environ.get("CXX", "c++")


def recorded_calls(cases, dtypes, monkeypatch):
    calls = []

    def record(kernel, *arguments):
        storages, passed = {}, list(arguments)
        for position, value in enumerate(arguments):
            if isinstance(value, torch.Tensor):
                storage = value.untyped_storage()
                storages[storage.data_ptr()] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes()
                place = storage.data_ptr(), value.data_ptr() - storage.data_ptr()
                passed[position] = (*place, value.dtype == torch.bfloat16, tuple(value.shape), value.stride())
        calls.append((kernel, storages, passed))
        _native.run(kernel, *arguments)

    for module in vars(cpu).values():
        if module is not _native and hasattr(module, "run"):
            monkeypatch.setattr(module, "run", record)
    for case in cases:
        for dtype in dtypes:
            arguments = draw_arguments(case, dtype, CPU)
            differentiate(function(case)(**arguments), arguments)
    return calls


@pytest.mark.parametrize(
    ("checks", "runtime", "cases", "dtypes"),
    [
        ("address,undefined", "libasan.so", [*SHARED, *RANDOM, *THREADED], (torch.float32, torch.bfloat16)),
        ("thread", "libtsan.so", THREADED, (torch.bfloat16,)),
    ],
    ids=["address", "thread"],
)
def test_the_sanitizer_finds_nothing(checks, runtime, cases, dtypes, tmp_path, monkeypatch):
    runtime = subprocess.check_output([CXX, f"-print-file-name={runtime}"], text=True).strip()
    if not Path(runtime).is_absolute():
        pytest.skip("the compiler has no such sanitizer")
    calls = recorded_calls(cases, dtypes, monkeypatch)
    kernels = {name for source in SOURCES for name in re.findall(r"^EXPORT\((\w+)", source.read_text("utf-8"), re.M)}
    assert {kernel for kernel, *_ in calls} == kernels
    (tmp_path / "calls").write_bytes(pickle.dumps(calls))

    # The portable build, since the sanitizers do not see AVX-512's masked accesses.
    flags = ["-std=c++17", "-Og", "-shared", "-fPIC", f"-fsanitize={checks}", "-fno-sanitize-recover=all"]
    flags += [f"-isystem{sysconfig.get_path('include')}", "-DMODULE_INIT=PyInit_ops"]
    subprocess.run([CXX, *flags, *SOURCES, HERE / "fork_threads.cpp", "-o", tmp_path / "ops.so"], check=True)
    replay = [sys.executable, "-I", HERE / "replay_ops.py", tmp_path]
    fixed_addresses = ["setarch", platform.machine(), "-R"]  # GCC's sanitizers can fail under a kernel's widest ASLR
    if subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode:  # containers may deny it
        fixed_addresses = []
    variables = [f"LD_PRELOAD={runtime}", "ASAN_OPTIONS=detect_leaks=0"]
    result = subprocess.run([*fixed_addresses, "env", *variables, *replay], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    replayed, forks = map(int, result.stdout.split())
    assert replayed == len(calls)
    assert forks >= len(kernels)
