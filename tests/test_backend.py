import os
import subprocess
import sys
import warnings

import pytest
import torch

from fastfusion import backend, nn, use_backend
from fastfusion.errors import InputError
from fastfusion.kernels.runtime.launch import launches


def kernels_ran(device, dtype=torch.float32):
    before = launches.total()
    nn.BatchNormAct(2).to(device, dtype)(torch.randn(3, 2, device=device, dtype=dtype))
    return launches.total() > before


def python(code, **environment):
    return subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment, text=True).strip()


def test_each_backend_takes_its_path(device):
    with use_backend("fused"):
        assert kernels_ran(device)
        with use_backend("reference"):
            assert not kernels_ran(device)
        assert backend.current_backend() == "fused"
    with use_backend("auto"):
        assert kernels_ran(device) == (device.type == "cuda")


def test_fused_never_falls_back(device, monkeypatch):
    with use_backend("fused"):
        with pytest.raises(RuntimeError, match="float64"):
            kernels_ran(device, torch.float64)
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        with pytest.raises(RuntimeError, match="bfloat16"):
            kernels_ran("cpu", torch.bfloat16)
        monkeypatch.delenv("TRITON_INTERPRET")
        with pytest.raises(RuntimeError, match="TRITON_INTERPRET"):
            kernels_ran("cpu")


@pytest.mark.gpu
def test_auto_warns_once_with_the_reason(monkeypatch):
    monkeypatch.setattr(backend, "_warned", set())
    with pytest.warns(UserWarning, match="float64"):
        assert not kernels_ran("cuda", torch.float64)
    with warnings.catch_warnings(action="error"):
        assert not kernels_ran("cuda", torch.float64)


def test_unknown_names_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="auto, fused, reference"), use_backend("triton"):
        pass
    monkeypatch.setattr(backend, "_backend", "fast")
    with pytest.raises(InputError, match="FASTFUSION_BACKEND"):
        kernels_ran("cpu")


def test_the_operators_load_no_heavy_library_and_read_the_variable():
    heavy = {
        "pandas",
        "scipy",
        "matplotlib",
        "sklearn",
        "typer",
        "fastfusion.data",
        "fastfusion.kernels.runtime.launch",
    }
    code = f"import sys, fastfusion.ops; print(fastfusion.backend.current_backend(), *{heavy} & set(sys.modules))"
    assert python(code, FASTFUSION_BACKEND="reference") == "reference"


def test_nvtx_ranges_surround_operators_when_asked():
    pytest.importorskip("nvtx")
    code = """
import contextlib, nvtx, torch
nvtx.annotate = lambda name, domain: print(domain, name) or contextlib.nullcontext()
from fastfusion import nn
nn.BatchNormAct(2).eval()(torch.randn(3, 2))
"""
    assert python(code, FASTFUSION_NVTX="1", FASTFUSION_BACKEND="fused", TRITON_INTERPRET="1") == "fastfusion normalise"
