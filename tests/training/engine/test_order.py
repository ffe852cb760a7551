import numpy as np

from fastfusion.training.engine.order import epoch_order
from tests.tiny_runs import tiny

LABELS = np.array([0] * 90 + [1] * 8 + [2] * 2 + [3] * 20)
CLIPS = np.arange(100)


def test_an_epoch_shuffles_the_training_clips_anew_and_repeatably():
    recipe = tiny("batch_size=10", "passes=2")
    order = epoch_order(recipe, CLIPS, LABELS, 0)
    assert np.array_equal(np.bincount(order.ravel()), [2] * 100)
    assert np.array_equal(order, epoch_order(recipe, CLIPS, LABELS, 0))
    assert not np.array_equal(order, epoch_order(recipe, CLIPS, LABELS, 1))


def test_balanced_sampling_draws_each_training_class_equally():
    order = epoch_order(tiny("batch_size=33", "balanced_sampling=true"), CLIPS, LABELS, 0)
    assert np.bincount(LABELS[order.ravel()]).tolist() == [33, 33, 33]


def test_fewer_clips_than_a_batch_still_fill_the_steps():
    order = epoch_order(tiny("batch_size=32", "min_steps_per_epoch=5"), CLIPS[:4], LABELS, 0)
    assert order.shape == (5, 32)
    assert np.bincount(order.ravel()).tolist() == [40] * 4
