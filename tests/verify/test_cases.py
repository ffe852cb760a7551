"""The table of cases leaves no kernel out."""

from collections import Counter

import pytest
import torch
from triton.runtime import KernelInterface

from fastfusion import backend
from fastfusion.kernels.runtime.launch import launches
from fastfusion.verify import all_cases, runnable
from fastfusion.verify.calls import differentiate, draw_arguments, fused
from tests.kernel_names import kernels_by_file

# cuDNN runs only on a GPU. There the large cases reach these, and elsewhere `tests/kernels` does, around a stand-in.
AROUND_CUDNN = "cudnn.py"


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
