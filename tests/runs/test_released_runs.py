import json
from pathlib import Path

import numpy as np
import pytest

from fastfusion import training

VERSION_1 = Path(__file__).with_name("run_format_1")


def test_a_run_folder_of_format_1_still_predicts_the_same():
    """The folder was trained on synthetic motion. Never write it again: later formats get a folder of their own."""
    recorded = json.loads((VERSION_1 / "predictions.json").read_text())
    predictions = training.Predictor(VERSION_1).predict_many(list(np.load(VERSION_1 / "clips.npy")))
    for prediction, expected in zip(predictions, recorded, strict=True):
        assert prediction.probabilities == pytest.approx(expected, abs=1e-4)
