"""These tests run in a process of their own, as this one may have defined the kernels for the interpreter.

pytest does not rewrite their assertions there, so those that compare values give a message.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from inspect import signature
from multiprocessing import get_context

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="emulate every case in each dtype on each GPU")


def _prepare():
    os.environ.pop("TRITON_INTERPRET", None)
    torch.use_deterministic_algorithms(True)  # new tensors then hold NaN, so an element that is never written shows


@pytest.fixture(scope="session", autouse=True)
def worker():
    if torch.cuda.is_available():
        pytest.skip("the other tests run the compiled kernels on this machine's GPU")
    with ProcessPoolExecutor(1, get_context("spawn"), _prepare) as executor:
        yield executor


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test, fixtures = pyfuncitem.obj, pyfuncitem.funcargs
    fixtures["worker"].submit(test, **{name: fixtures[name] for name in signature(test).parameters}).result()
    return True
