"""The stages, the most valuable first."""

from fastfusion.bench.qualify import checks, gpu_tests, timings
from fastfusion.bench.qualify.jobs import Stage

STAGES = (
    Stage("verify", "Every check of `fastfusion verify`, and the check before training", checks.verify_jobs),
    Stage("tests", "The tests that use a GPU", gpu_tests.test_jobs),
    # Its peers compile for minutes, so they must start at once to end within a short run.
    Stage("step", "MAFormer's training step against its peers", timings.step_jobs, head_start=0.25),
    Stage("fusions", "That step with and without the fusions across operators", timings.fusion_jobs),
    Stage("replay", "Small eager calls with and without the replay of launches", timings.replay_jobs),
    Stage("operators", "Each operator against its peers", timings.operator_jobs),
    Stage("sweep", "Operators at random sizes against their peers", timings.sweep_jobs),
    Stage("sanitizer", "The small cases under compute-sanitizer", checks.sanitizer_jobs),
    Stage("tuner", "What tuning gains at the sweep's points", timings.tuner_jobs),
    Stage("models", "The step's slower peers, UCFFormer, one clip, and the first step", timings.model_jobs),
)
