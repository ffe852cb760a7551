import pytest

from fastfusion import data
from tests.training.helpers import train


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """A user's folder: 8 classes by 4 subjects, once each, as skeleton and inertial files with a manifest."""
    return data.write_synthetic(tmp_path_factory.mktemp("clips"), subjects=4, trials=1)


@pytest.fixture(scope="session")
def trained(clips, tmp_path_factory):
    """A run that has learned enough for its labels to differ. Tests must not change it."""
    out = tmp_path_factory.mktemp("runs") / "trained"
    train(out, clips, "epochs=10", "min_steps_per_epoch=8", "model.joint_embedding=true")
    return out
