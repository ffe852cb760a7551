"""The rule lets noise pass and stops errors. No kernel runs here: references stand in for them."""

import pytest
import torch
from torch.nn import functional as F

from fastfusion.verify import Case, all_cases, rule
from fastfusion.verify.calls import differentiate, draw_arguments, literal
from fastfusion.verify.rule import assess, hold_to_rule

SMALL = [case for case in all_cases() if not case.gpu_only]


def exact_gradients(case, dtype):
    """Those that a share can be taken of: not zero, and within float16's range."""
    wide = draw_arguments(case, dtype, "cpu", torch.float64)
    exact = differentiate(literal(case)(**wide), wide)
    return {name: x for name, x in exact.items() if name.startswith("d") and 1e-4 < x.abs().max() < 6e4}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("operator", sorted({case.operator for case in SMALL}))
def test_some_case_catches_one_percent_in_any_gradient(operator, dtype):
    caught = {}
    for case in (case for case in SMALL if case.operator == operator):
        if wrong := {name: (1.01 * x, x) for name, x in exact_gradients(case, dtype).items() if not caught.get(name)}:
            caught |= {error.tensor: not error.passed for error in hold_to_rule(case, dtype, wrong)}
    assert caught
    assert [name for name, hit in caught.items() if not hit] == []


def false_alarms(seeds):
    """One number, summed in float16 from either end: two equally good ways."""
    alarms = 0
    for seed in range(seeds):
        x = torch.randn(12, generator=torch.Generator().manual_seed(seed))
        case = Case("sum", "", lambda x=x: {"x": x - x.mean()}, fusion=lambda x: sum(x.unbind()))
        arguments = draw_arguments(case, torch.float16, "cpu")
        errors = assess(case, torch.float16, case.fusion(arguments["x"].flip(0)), arguments)
        alarms += not all(error.passed for error in errors)
    return alarms


def test_an_equally_good_sum_passes_though_one_rounding_would_often_fail_it(monkeypatch):
    assert false_alarms(100) == 0
    monkeypatch.setattr(rule, "ROUNDINGS", 1)
    assert false_alarms(100) > 10


def test_an_output_on_the_other_side_of_a_kink_neither_fails_nor_excuses():
    case = Case("relu", "", lambda: {"x": torch.tensor([-1.0, 1e-8, 1.0, 2.0])}, fusion=lambda x: F.relu(x))

    def passed(operator):
        arguments = draw_arguments(case, torch.float32, "cpu")
        return [error.passed for error in assess(case, torch.float32, operator(arguments["x"]), arguments)]

    assert passed(lambda x: F.relu(x - 2e-8)) == [True, True]
    assert passed(lambda x: F.relu(x - 2e-8) + 0.01 * (x - x.detach())) == [True, False]
    assert passed(lambda x: F.relu(-x))[0] is False


@pytest.mark.parametrize(
    ("result", "passes"),
    [([300, 1], True), ([torch.nan, 1], False), ([torch.inf, 1], False), ([303, 1], False), ([300], False)],
)
def test_an_overflowing_reference_excuses_nothing(result, passes):
    case = Case("root of square", "", lambda: {"x": torch.tensor([300.0, 1.0])}, fusion=lambda x: x.square().sqrt())
    pair = torch.tensor(result, dtype=torch.float16), torch.tensor([300.0, 1.0], dtype=torch.float64)
    assert hold_to_rule(case, torch.float16, {"out": pair})[0].passed == passes


@pytest.mark.parametrize(
    ("result", "passes"), [([torch.inf, 1], True), ([-torch.inf, 1], False), ([6e4, 1], False), ([torch.inf, 2], False)]
)
def test_a_value_past_the_dtypes_range_must_be_infinite_and_widens_no_floor(result, passes):
    case = Case("square", "", lambda: {"x": torch.tensor([1000.0, 1.0])}, fusion=lambda x: x.square())
    pair = torch.tensor(result, dtype=torch.float16), torch.tensor([1e6, 1.0], dtype=torch.float64)
    assert hold_to_rule(case, torch.float16, {"out": pair})[0].passed == passes
