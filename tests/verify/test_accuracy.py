"""The check can fail, and the command reports it."""

import json
import sys
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from typer.testing import CliRunner

from fastfusion import backend, ops, reference
from fastfusion.cli import app, main
from fastfusion.kernels.pooled_attention import map_kernels
from fastfusion.ops._dispatch import OPERATORS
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
    with backend.without("replay"):  # on a GPU it would go around the wrong kernel, or keep it for later tests
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_wrong_kernel_fails(wrong_kernel, dtype, device):
    verdict = check(case_named("attention_map: 2×2×5"), dtype, device)
    assert not verdict.passed
    assert not verdict.worst.passed


@pytest.mark.parametrize("form", ["fused", "cpu"])
def test_right_numbers_from_another_backend_fail(form, monkeypatch, device):
    monkeypatch.setattr(ops, "attention_map", reference.attention_map)
    verdict = check(case_named("attention_map: 2×2×5"), torch.float32, device if form == "fused" else "cpu", form)
    assert verdict.worst.passed
    assert (verdict.passed, verdict.fault) == (False, f"the {form} backend did not run")


def test_a_fused_form_that_launches_nothing_fails(device):
    with mock.patch.dict(vars(OPERATORS["apply_map"]), fused=reference.apply_map):
        assert not check(case_named("apply_map: 2×2×5"), torch.float32, device).passed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_one_percent_in_a_kernels_gradient_fails_behind_an_activation(dtype, device):
    operator = OPERATORS["batch_norm_act"]

    def spoiled(x, *rest, fused=operator.fused):
        x.register_hook(lambda gradient: 1.01 * gradient)
        return fused(x, *rest)

    with mock.patch.dict(vars(operator), fused=spoiled):
        verdict = check(case_named("batch_norm_act: ReLU, one past a tile"), dtype, device)
    assert [error.tensor for error in verdict.errors if not error.passed] == ["dx"]


def test_a_mix_up_of_two_outputs_gradients_fails(device):
    operator = OPERATORS["add_layer_norm"]

    def mixed_up(*given, fused=operator.fused, **options):
        normed, total = fused(*given, **options)
        return normed.detach() + (total - total.detach()), total.detach() + (normed - normed.detach())

    with mock.patch.dict(vars(operator), fused=mixed_up):
        verdict = check(case_named("add_layer_norm: unequal gradients"), torch.float32, device)
    assert [error.tensor for error in verdict.errors if not error.passed] == ["dx", "dresidual", "dweight", "dbias"]


def test_a_wrong_count_of_batches_fails(device):
    operator = OPERATORS["normalise_twice"]

    def uncounted(x, residual, norm, fused=operator.fused):
        return fused(x, residual, norm._replace(batches=None))

    with mock.patch.dict(vars(operator), fused=uncounted):
        verdict = check(case_named("normalise_twice: ReLU, one past a tile, counted"), torch.float16, device)
    assert [error.tensor for error in verdict.errors if not error.passed] == ["batches"]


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
    assert result.stderr.count("FAILED") == sum(not row["passed"] for row in report["checks"])
    on_the_cpu = [(row["dtype"], row["passed"]) for row in report["checks"] if row["backend"] == "cpu"]
    assert set(on_the_cpu) == {("float32", True), ("bfloat16", True)}


def test_each_row_is_printed_before_the_next_check_starts(monkeypatch, tmp_path):
    log, lines_so_far = tmp_path / "log", []

    def watched(*arguments):
        lines_so_far.append(log.read_bytes().count(b"\n"))
        return check(*arguments)

    with log.open("w", encoding="utf-8") as redirected, monkeypatch.context() as patch:
        patch.setattr("fastfusion.verify.check", watched)
        patch.setattr(sys, "stdout", redirected)
        app(["verify", "bias_act"], standalone_mode=False)
    assert lines_so_far[:2] == [1, 2]


@pytest.mark.parametrize("goes_on", [True, False], ids=["the GPU lives", "the GPU is lost"])
def test_a_case_that_raises_is_a_failed_row(goes_on, monkeypatch):
    def raising(case, dtype, *rest):
        if dtype == torch.float32:
            raise RuntimeError("no such luck\nand a long story")
        return check(case, dtype, *rest)

    monkeypatch.setattr("fastfusion.verify.check", raising)
    monkeypatch.setattr("fastfusion.runtime.hardware.gpu_is_lost", lambda: not goes_on)
    result = CliRunner().invoke(app, ["verify", "bias_act", "--json"])
    first, *others = json.loads(result.stdout)["checks"]
    assert (result.exit_code, first["passed"], first["fault"]) == (1, False, "RuntimeError: no such luck")
    assert bool(others) == goes_on
    assert all(row["passed"] == (row["dtype"] != "float32") for row in others)


@pytest.mark.parametrize(("capability", "hip"), [((7, 5), None), ((9, 4), "6.4")], ids=["T4", "ROCm"])
def test_an_unsupported_gpu_gets_one_line(capability, hip, monkeypatch, capsys):
    on_gpu = mock.Mock(is_cuda=True, dtype=torch.float32, device=torch.device("cuda", 0))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(backend, "_capable", set())
    monkeypatch.setattr(torch, "empty", lambda *_, **__: on_gpu)
    monkeypatch.setattr(torch.version, "hip", hip)
    facts = {
        "is_available": lambda: True,
        "get_device_name": lambda: "X",
        "get_device_capability": lambda _: capability,
    }
    with mock.patch.multiple(torch.cuda, **facts), pytest.raises(SystemExit, match="2"):
        main(["verify"])
    reason = "the kernels need an NVIDIA GPU of compute capability 8.0 or newer"
    assert capsys.readouterr() == ("", f"error: the kernels cannot be verified on X: {reason}\n")


def test_without_triton_the_cpu_forms_are_checked(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(sys.modules["fastfusion.cli.verify"], "find_spec", lambda _: None)
    report = json.loads(CliRunner().invoke(app, ["verify", "attention_map", "--json"]).stdout)
    assert (report["passed"], report["ran_on"], {row["backend"] for row in report["checks"]}) == (True, "cpu", {"cpu"})
    with pytest.raises(SystemExit, match="2"):
        main(["verify", "linear_act"])
