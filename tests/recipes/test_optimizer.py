import pytest

from fastfusion.recipes.optimizer import OptimizerSettings, learning_rate


def test_the_papers_schedule_warms_up_and_drops_at_its_milestones():
    settings = OptimizerSettings(lr=0.1, warmup_epochs=5, schedule="step", milestones=(60, 80))
    rates = [learning_rate(settings, step, 10, 90) for step in (0, 24, 49, 599, 600, 799, 800)]
    assert rates == pytest.approx([0.002, 0.05, 0.1, 0.1, 0.01, 0.01, 0.001])


def test_cosine_decay_halves_midway_and_ends_near_zero():
    settings = OptimizerSettings(lr=1.0, warmup_epochs=2)
    assert [learning_rate(settings, step, 10, 12) for step in (20, 70, 119)] == pytest.approx([1, 0.5, 0], abs=1e-3)


def test_a_shortened_run_still_reaches_its_rate():
    settings = OptimizerSettings(lr=1.0, warmup_epochs=5)
    assert max(learning_rate(settings, step, 10, 1) for step in range(10)) == 1.0
