"""The check can fail."""

import json
import sys

import pytest
import torch
import triton
import triton.language as tl
from typer.testing import CliRunner

from fastfusion import ops, reference
from fastfusion.cli import app
from fastfusion.kernels.pooled_attention import map_kernels
from fastfusion.verify import all_cases, check


def case_named(name):
    return next(case for case in all_cases() if case.name == name)


@triton.jit
def activate_with_unscaled_beta(scores, is_key, beta, ACTIVATION: tl.constexpr):
    """The tempting mistake: subtract the row's maximum, and leave β as it is."""
    scores = tl.where(is_key, scores, -float("inf"))
    weights = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    inverse = 1 / (tl.sum(weights, 1, keep_dims=True) + beta)
    return weights * inverse, inverse


@pytest.fixture
def wrong_kernel(monkeypatch):
    monkeypatch.setattr(map_kernels, "activate", activate_with_unscaled_beta)
    launchers = sys.modules["fastfusion.kernels.pooled_attention"]
    monkeypatch.setattr(launchers, "map_from_scores", triton.jit(map_kernels.map_from_scores.fn))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_wrong_kernel_fails(wrong_kernel, dtype, device):
    verdict = check(case_named("attention_map: 2×2×5"), dtype, device)
    assert not verdict.passed
    assert not verdict.worst.passed


def test_right_numbers_without_a_kernel_fail(monkeypatch, device):
    monkeypatch.setattr(ops, "attention_map", reference.attention_map)
    verdict = check(case_named("attention_map: 2×2×5"), torch.float32, device)
    assert verdict.worst.passed
    assert not verdict.passed


def test_the_command_prints_a_table_and_says_where_it_ran(device):
    result = CliRunner().invoke(app, ["verify", "bias_act"])
    assert result.exit_code == 0
    assert "bias_act: 4×5×3" in result.output
    assert ("on the GPU" if device.type == "cuda" else "interpreter") in result.output


def test_the_command_exits_non_zero_on_a_failure(wrong_kernel):
    result = CliRunner().invoke(app, ["verify", "attention_map", "--json"])
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"]) == (1, False)
    assert report["checks"][0]["errors"]["out"]["fused"] > report["checks"][0]["errors"]["out"]["allowed"]
