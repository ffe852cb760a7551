import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import accuracy_score, f1_score, log_loss, top_k_accuracy_score

from fastfusion.inference.metrics import score


@pytest.mark.parametrize("clips", [7, 300])
def test_scores_equal_scikit_learns(clips):
    random = np.random.default_rng(clips)
    labels, classes = random.integers(0, 11, clips), range(12)
    logits = random.normal(size=(clips, 12)) + 2 * np.eye(12)[labels]
    assert score(logits, labels) == pytest.approx(
        {
            "top1": accuracy_score(labels, logits.argmax(axis=1)),
            "top5": top_k_accuracy_score(labels, logits, k=5, labels=classes),
            "macro_f1": f1_score(labels, logits.argmax(axis=1), average="macro"),
            "loss": log_loss(labels, softmax(logits, axis=1), labels=classes),
            "clips": clips,
        }
    )
