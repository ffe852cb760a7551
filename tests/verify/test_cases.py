"""The table of cases leaves no kernel out."""

import ast
from collections import Counter
from pathlib import Path

import pytest
import torch
from triton.runtime import KernelInterface

from fastfusion import backend, kernels
from fastfusion.kernels.runtime.launch import launches
from fastfusion.verify import all_cases, runnable
from fastfusion.verify.calls import differentiate, draw_arguments, fused

# cuDNN runs only on a GPU. There the large cases reach these, and elsewhere `tests/kernels` does, around a stand-in.
AROUND_CUDNN = "cudnn.py"


def kernels_by_file():
    """The Triton functions that no other one calls: whatever is launched, however it gets to `launch`."""
    functions = {
        node: path.name
        for path in Path(kernels.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.FunctionDef) and any("triton.jit" in ast.unparse(d) for d in node.decorator_list)
    }
    calls = (node for function in functions for node in ast.walk(function) if isinstance(node, ast.Call))
    called = {ast.unparse(call.func).rpartition(".")[2] for call in calls}
    return {function.name: file for function, file in functions.items() if function.name not in called}


@pytest.mark.skipif(not backend.interpreting(), reason="replays on a GPU need real launches")
def test_a_small_case_reaches_every_kernel(monkeypatch):
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    before = launches.copy()
    for case in all_cases():
        for dtype in runnable(case, torch.device("cpu")):
            arguments = draw_arguments(case, dtype, "cpu")
            differentiate(fused(case)(**arguments), arguments)
    assert set(launches - before) == {name for name, file in kernels_by_file().items() if file != AROUND_CUDNN}


def test_no_two_cases_share_a_name():
    assert [name for name, count in Counter(case.name for case in all_cases()).items() if count > 1] == []
