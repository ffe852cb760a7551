"""The search, with clocks that make up their times from what a step launches."""

import json
from itertools import count

import pytest
import torch
from triton.runtime.errors import OutOfResources

from fastfusion import backend, models, nn, tuning, use_backend
from fastfusion.cli import main
from fastfusion.errors import InputError
from fastfusion.kernels.attention import streamed
from fastfusion.kernels.runtime import tuned
from fastfusion.kernels.runtime.launch import launches
from fastfusion.ops import beta_attention
from fastfusion.runtime import hardware
from fastfusion.tuning.workloads import WORKLOADS, workload
from fastfusion.verify import check
from fastfusion.verify.calls import differentiate, draw_arguments, fused
from fastfusion.verify.observed import calls_of

TUNED = ["mag", "projected_attention", "normalised_csa", "stacked_axis_attention"]


@pytest.fixture
def attend(device):
    """Four queries and 70 keys take the streamed kernels, whose forward pass ships with CHUNK = 32."""
    q, k = (torch.zeros(3, 1, length, 16, dtype=torch.float16, device=device) for length in (4, 70))
    yield lambda: beta_attention(q, k, k, rope=False)
    tuning.use_table(None)


@pytest.fixture
def forward(monkeypatch):
    """Notes each forward launch's settings. No kernel runs while a clock is `timing`, and `sabotage` replaces it."""

    class Spy:
        timing, sabotage, settings = False, None, None

        def launch(self, kernel, *arguments, real=streamed.launch, **settings):
            if kernel is streamed.streamed_forward:
                self.settings = settings
                if self.sabotage and settings["CHUNK"] == 64:
                    return self.sabotage(lambda: real(kernel, *arguments, **settings), out=arguments[6][0])
            return None if self.timing else real(kernel, *arguments, **settings)

        def clock(self, samples):
            def times(works):
                self.timing = True
                try:
                    return {name: (work(), samples(self.settings))[1] for name, work in works.items()}
                finally:
                    self.timing = False

            return times

    spy = Spy()
    monkeypatch.setattr(streamed, "launch", spy.launch)
    return spy


def best_at_64(settings):
    return [{32: 100.0, 64: 50.0, 128: 70.0}[settings["CHUNK"]]] * 5


def saved(path):
    (changes,) = json.loads(path.read_text(encoding="utf-8"))["platforms"].values()
    return list(changes.values())


def test_a_faster_setting_is_saved_and_then_launched_for_that_call_alone(attend, forward, tmp_path, device):
    def chunk(call=attend):
        with use_backend("fused"):
            call()
        return forward.settings["CHUNK"]

    (outcome,) = tuning.tune(lambda: (attend(), attend()), tmp_path / "table.json", clock=forward.clock(best_at_64))
    assert (outcome.speedup, outcome.refused, saved(tmp_path / "table.json")) == (2.0, [], [{"CHUNK": 64}])
    assert chunk() == 32
    tuning.use_table(tmp_path / "table.json")
    assert chunk() == 64
    q, k = (torch.zeros(1, 1, length, 16, dtype=torch.float16, device=device) for length in (4, 70))
    assert chunk(lambda: beta_attention(q, k, k, rope=False)) == 64
    assert chunk(lambda: beta_attention(q, k, k, rope=False, causal=True)) == 32

    tuning.tune(attend, tmp_path / "table.json", clock=forward.clock(lambda settings: [1.0] * 5))
    assert saved(tmp_path / "table.json") == []


def slightly_wrong(run, out):
    run()
    out *= 1.02


def too_large(run, out):
    raise OutOfResources(2, 1, "shared memory")


@pytest.mark.parametrize(
    ("sabotage", "reason"),
    [(slightly_wrong, "out is off by"), (lambda run, out: None, "out is off by nan"), (too_large, "shared memory")],
)
def test_a_wrong_setting_is_refused_however_fast(attend, forward, tmp_path, sabotage, reason):
    forward.sabotage = sabotage
    (outcome,) = tuning.tune(attend, tmp_path / "table.json", clock=forward.clock(best_at_64))
    (refusal,) = outcome.refused
    assert reason in refusal
    assert saved(tmp_path / "table.json") == []
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_setting_that_is_wrong_for_a_later_call_is_withdrawn(attend, forward, tmp_path):
    def spoil(outcome):
        forward.sabotage = slightly_wrong

    first, second = tuning.tune(
        lambda: (attend(), attend()), tmp_path / "table.json", report=spoil, clock=forward.clock(best_at_64)
    )
    assert first.changes
    assert "an earlier call" in second.refused[0]
    assert saved(tmp_path / "table.json") == []


@pytest.mark.parametrize(
    "faster",
    [
        lambda turn: [70.0, 80.0, 90.0, 100.0, 110.0],  # within the spread
        lambda turn: [99.5] * 5,  # steady, but too small
        lambda turn: [100.0 if turn else 50.0] * 5,  # once only
    ],
)
def test_noise_is_no_win(attend, forward, tmp_path, faster):
    turns = count()
    clock = forward.clock(lambda settings: faster(next(turns)) if settings["CHUNK"] == 64 else [100.0] * 5)
    tuning.tune(attend, tmp_path / "table.json", clock=clock)
    assert next(turns) > 0
    assert saved(tmp_path / "table.json") == []


def test_another_file_is_never_overwritten_and_no_time_is_spent(attend, tmp_path):
    (tmp_path / "metrics.json").write_text('{"top1": 0.9}', encoding="utf-8")
    for path, cause in (("metrics.json", "not a tuning table"), ("absent/table.json", "cannot be written")):
        with pytest.raises(InputError, match=cause):
            tuning.tune(attend, tmp_path / path, clock=None)
    assert (tmp_path / "metrics.json").read_text(encoding="utf-8") == '{"top1": 0.9}'


def test_a_call_past_the_kernels_limits_is_passed_over(tmp_path, device):
    q = torch.zeros(1, 1, 2, 130, device=device)
    with use_backend("reference"):
        (outcome,) = tuning.tune(lambda: beta_attention(q, q, q), tmp_path / "table.json", clock=None)
    assert "head sizes up to 128" in outcome.refused[0]


def test_the_models_calls_are_found_with_their_fusions(device):
    maformer = models.MAFormer(2, "coco17", widths=(8,), groups=2, heads=1).to(device)
    encoder = nn.FTMT(dim=16, heads=1, layers=1, steps=2).to(device)
    x, tokens = torch.zeros(3, 3, 6, 17, 1, device=device), torch.zeros(3, 2, 2, 16, device=device)
    with use_backend("fused"):
        names = [call.operator.name for call in calls_of(lambda: (maformer(x), encoder(tokens)))]
    assert [name for name in names if name in TUNED] == TUNED
    assert not {"csa", "pooled_attention_packed", "axis_attention_packed"} & set(names)


@pytest.mark.parametrize("extreme", [min, max])
@pytest.mark.parametrize("name", TUNED[1:])
def test_the_choices_are_right_and_change_no_saved_buffer(name, extreme, device):
    def saved_shapes():
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (shapes.append(x.shape), x)[1], lambda x: x):
            arguments = draw_arguments(case, torch.float32, device)
            outputs = fused(case)(**arguments)
        return shapes, outputs, arguments

    block, encoder = (
        nn.MAA(8, 8, 5, groups=2, heads=1).to(device),
        nn.FTMT(dim=16, heads=1, layers=1, steps=2).to(device),
    )
    x = torch.zeros(2, 2, 5, 8, device=device).permute(0, 3, 1, 2)
    with use_backend("fused"):
        calls = calls_of(lambda: (block(x), encoder(torch.zeros(2, 2, 2, 16, device=device))))
    (case,) = (call.case(1) for call in calls if call.operator.name == name)
    with tuned.trying({}) as trial:
        shipped, *call = saved_shapes()
        differentiate(*call)
    changes = {
        site: {name: extreme(values) for name, values in offer.choices.items()} for site, offer in trial.offers.items()
    }
    assert changes
    with tuned.trying(changes):
        assert saved_shapes()[0] == shipped
        assert check(case, torch.float32, device).passed


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_calls_an_operator(name, device):
    sizes = {"maformer": "1x3x6x17x1", "axis_attention": "1x2x2x1x8"}.get(name, "1x16x2×8")
    with use_backend("reference"):
        calls = calls_of(workload(f"{name}:{sizes}", torch.bfloat16, device))
    assert {call.dtype for call in calls} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("mlp:3", "no such workload"),
        ("csa", "expected csa:BxCxHxW"),
        ("csa:0x16x2x2", "positive"),
        ("csa:9999x9999x99x9", "2³¹"),
    ],
)
def test_the_command_names_a_bad_workload(text, cause, capsys):
    before = launches.total()
    with pytest.raises(SystemExit, match="2"):
        main(["tune", text])
    assert cause in capsys.readouterr().err
    assert launches.total() == before


def test_a_gpu_that_the_kernels_do_not_serve_is_refused(attend, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(backend, "_obstacle", lambda x: "the kernels need another GPU")
    with use_backend("reference"), pytest.raises(InputError, match="need another GPU"):
        tuning.tune(attend, tmp_path / "table.json", clock=None)
    monkeypatch.setattr(hardware, "choose_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "csa:1x16x2x2", "--out", str(tmp_path / "table.json")])
    assert capsys.readouterr().err == "error: there is nothing to tune: the kernels need another GPU\n"
    assert not (tmp_path / "table.json").exists()


def test_the_command(tmp_path, capsys, device):
    with pytest.raises(SystemExit) as exit_:
        main(["tune", "axis_attention:64x3x8x8x64", "--out", str(tmp_path / "table.json")])
    output, errors = capsys.readouterr()
    if device.type == "cuda":
        assert exit_.value.code == 0
        assert output.count("axis_attention_packed") == 2
    else:
        assert (exit_.value.code, errors) == (2, "error: tuning times the kernels on a GPU, and there is none\n")
    assert (tmp_path / "table.json").exists() == (device.type == "cuda")
