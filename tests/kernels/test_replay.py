"""Replays need a GPU. Without one, a stand-in for the compiled kernel shows what it would be given."""

import ctypes
import gc
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fastfusion import ops, use_backend
from fastfusion.backend import without
from fastfusion.kernels.runtime import replay, tuned
from fastfusion.kernels.runtime.launch import Launch, Recording, launches
from fastfusion.verify import all_cases
from fastfusion.verify.calls import differentiate, draw_arguments, fused, incoming_gradient


def recorded(inputs, result, *launched, scratch=()):
    binary = mock.MagicMock()
    return replay.Replay(
        Recording([Launch("kernel", binary, (7,), launched)], list(scratch)), list(inputs), result
    ), binary


def test_a_replay_keeps_offsets_and_constants_but_takes_new_tensors():
    x, y, other = torch.zeros(2, 6), torch.zeros(3, 2).T, torch.zeros(2, 6)
    again, binary = recorded((x,), [y], y, (x[1], 6, None), 16)
    (fresh,) = again([other.data_ptr()], 3)
    assert (fresh.shape, fresh.stride()) == (y.shape, y.stride())
    assert fresh.data_ptr() != y.data_ptr()
    binary.__getitem__.assert_called_once_with((7, 1, 1))
    binary[0].assert_called_once_with(fresh.data_ptr(), (other[1].data_ptr(), 6, None), 16, stream=3)


def test_recording_keeps_no_tensor_alive_until_a_garbage_collection():
    tensors = [torch.zeros(4) for _ in range(3)]
    alive = [weakref.ref(x) for x in tensors]
    gc.disable()
    try:
        _kept = recorded(tensors[:1], tensors[1], tuple(tensors), scratch=tensors[2:])
        tensors.clear()
        assert [x() for x in alive] == [None] * 3
    finally:
        gc.enable()


def test_a_launch_that_is_not_the_whole_story_is_refused():
    x, y = torch.zeros(4), torch.zeros(4)
    for arguments, result, launched in (
        ((x,), y, (x.clone(), y)),  # a copy came first
        ((x,), y.sum(), (x,)),  # a sum came after
        ((x, x[:2]), y, (x, y)),  # the next call's arguments may not overlap
        ((x,), y[:2], (x, y)),  # the kernel writes beyond the result
    ):
        with pytest.raises(LookupError):
            recorded(arguments, result, *launched)


class Interpreted:
    """Stands in for a compiled kernel: it takes addresses, and runs the interpreter on the memory there."""

    def __init__(self, run, arguments):
        self.run, self.like = run, arguments

    def view(self, value, like):
        if isinstance(like, tuple):
            return (
                like._make(map(self.view, value, like))
                if hasattr(like, "_make")
                else tuple(map(self.view, value, like))
            )
        if not isinstance(like, torch.Tensor):
            return value
        size = like.untyped_storage().nbytes() - like.storage_offset() * like.itemsize
        return torch.frombuffer((ctypes.c_char * size).from_address(value), dtype=like.dtype) if size else like

    def __getitem__(self, grid):
        return lambda *arguments, stream: self.run(*self.view(arguments, self.like), grid=grid, warmup=False)


@pytest.fixture
def replaying(device, monkeypatch):
    """Counts the replays, which without a GPU go to the interpreter."""
    if device.type == "cpu":
        from triton.runtime.interpreter import InterpretedFunction

        def run(kernel, *arguments, real=InterpretedFunction.run, **settings):
            real(kernel, *arguments, **settings)
            named = (settings[name] for name in kernel.arg_names[len(arguments) :])
            return Interpreted(partial(real, kernel), (*arguments, *named))

        monkeypatch.setattr(InterpretedFunction, "run", run)
        monkeypatch.setattr(replay, "_stream", lambda device: 0)
    with (
        tuned.trying({}),  # no replay comes in from another test, or goes out to one
        mock.patch.object(replay.Replay, "__call__", autospec=True, side_effect=replay.Replay.__call__) as spy,
    ):
        yield spy


REPLAYS = {
    "add_layer_norm: 3×5×24": 2,
    "linear_act: 3×7×24 to 16, GELU": 2,
    "linear_act: many deep rows": 0,
    "temporal_shift: 2×3×16×3×2": 2,
    "beta_attention: constant v, 67 tokens": 2,
    "batch_norm_act: 3×8×2×5": 3,
    "normalised_csa: 2×8×2×3": 5,
    "csa: one column": 1,  # its gradient comes in another memory format, and is copied
    "projected_attention: 2×2×5": 3,
    "stacked_axis_attention: UCFFormer's grid": 4,
}


@pytest.mark.parametrize("name", REPLAYS)
def test_a_replay_of_several_launches_gives_the_launcher_s_bits(name, replaying, device, poisoned):
    def incoming(y):
        return incoming_gradient(y) if case.operator == "csa" else torch.empty_like(y).copy_(incoming_gradient(y))

    def step(factor):
        arguments, before = draw_arguments(case, case.dtypes[0], device), Counter(launches)
        for x in arguments.values():
            if getattr(x, "requires_grad", False):
                x.detach().mul_(factor)
        return differentiate(fused(case)(**arguments), arguments, incoming), launches - before

    (case,) = (case for case in all_cases() if case.name == name)
    with mock.patch.object(replay, "_stream", lambda device: None):
        expected, launched = step(0.5)
    first = step(1.0)  # kept, so that the replay gets other memory
    assert replaying.call_count == 0
    result, replayed = step(0.5)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert (replaying.call_count, replayed) == (REPLAYS[name], launched)
    assert not torch.equal(first[0]["out"], result["out"])


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("switch", [deterministic, partial(sdpa_kernel, SDPBackend.MATH)])
def test_a_replay_does_not_outlast_a_switch_that_keeps_attention_from_cudnn(switch, replaying, device):
    call = use_backend("fused")(partial(ops.beta_attention_packed, torch.randn(1, 2, 3, 1, 16, device=device)))
    with switch():
        call()
        call()
    call()
    assert replaying.call_count == 1


def test_a_benchmark_can_turn_replay_off(replaying, device):
    call = use_backend("fused")(partial(ops.beta_attention_packed, torch.randn(1, 2, 3, 2, 8, device=device)))
    call()
    with without("replay"):
        call()
    assert replaying.call_count == 0
    call()
    assert replaying.call_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("operator", "shape"),
    [
        (ops.beta_attention_packed, (5, 6, 3, 2, 16)),
        (lambda x: ops.axis_attention_packed(x, "time"), (5, 3, 2, 3, 2, 16)),
        (lambda x: ops.align_modalities(x)[0], (5, 3, 4, 16)),
        (ops.contrastive_loss, (5, 2)),
    ],
)
def test_replays_give_the_first_call_s_bits_on_other_memory(operator, shape):
    def step(x):
        out = operator(x)
        return out, *torch.autograd.grad(out, x, out.detach() + 1)

    x = torch.randn(shape, device="cuda", requires_grad=True)
    expected, copy, before = step(x), x.detach().clone().requires_grad_(), launches.total()
    x.detach().fill_(torch.nan)
    with mock.patch.object(replay.Replay, "__call__", autospec=True, side_effect=replay.Replay.__call__) as spy:
        torch.testing.assert_close(step(copy), expected, rtol=0, atol=0)
    assert spy.call_count == 2
    assert launches.total() == before + 2
