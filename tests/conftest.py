import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_configure():
    """Halves the interpreter's time: it patches all of `triton.language` again at every call of a helper function."""
    if os.environ.get("TRITON_INTERPRET") != "1" or find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    patch_once = cache(interpreter._patch_lang)

    def call_helper(self, *arguments, **options):
        patch_once(self.fn)
        return self.rewrite()(*arguments, **options)

    interpreter.InterpretedFunction.__call__ = call_helper


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FASTFUSION_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device():
    """Where the kernels run: a GPU, or the CPU through Triton's interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("FASTFUSION_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("FASTFUSION_TEST_DATA names no folder of real recordings")
    return Path(folder).resolve()


@pytest.fixture
def poisoned(monkeypatch):
    """Fresh buffers hold NaN, so an element that a kernel never writes fails the test."""

    def poisoning(allocate):
        def allocate_poisoned(*arguments, **options):
            x = allocate(*arguments, **options)
            if x.is_floating_point():
                x.detach().fill_(torch.nan)
            return x

        return allocate_poisoned

    for name in ("empty", "empty_like", "empty_strided"):
        monkeypatch.setattr(torch, name, poisoning(getattr(torch, name)))
    for name in ("new_empty", "new_empty_strided"):
        monkeypatch.setattr(torch.Tensor, name, poisoning(getattr(torch.Tensor, name)))


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """A user's folder: 8 classes by 4 subjects, once each, as skeleton and inertial files with a manifest."""
    from fastfusion import data

    return data.write_synthetic(tmp_path_factory.mktemp("clips"), subjects=4, trials=1)


@pytest.fixture(scope="session")
def trained(clips, tmp_path_factory):
    """A run that has learned enough for its labels to differ. Tests must not change it."""
    from tests.tiny_runs import train

    out = tmp_path_factory.mktemp("runs") / "trained"
    train(out, clips, "epochs=10", "min_steps_per_epoch=8", "model.joint_embedding=true")
    return out


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    """Five subjects' whole recordings of a sensor, with a manifest of spans."""
    from tests.timelines import write_manifest

    return write_manifest(tmp_path_factory.mktemp("recordings"))


@pytest.fixture(scope="session")
def timeline_run(recordings, tmp_path_factory):
    """A timeline run that has learned those recordings well. Tests must not change it."""
    from tests.timelines import train_timeline

    out = tmp_path_factory.mktemp("runs") / "timeline"
    train_timeline(out, recordings)
    return out
