"""The contract of every operator, on each backend that it lists, for each row of `fastfusion.verify.cases`."""

import inspect
from dataclasses import dataclass
from functools import cache, partial

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from fastfusion import ops, reference
from fastfusion.kernels.runtime.launch import launches
from fastfusion.ops._dispatch import OPERATORS, forced
from fastfusion.runtime.graphs import capturing
from fastfusion.verify import Case, all_cases, check, runnable
from fastfusion.verify.accuracy import backends
from fastfusion.verify.calls import as_tuple, differentiate, draw_arguments, function, incoming_gradient
from fastfusion.verify.rule import assess, beside_float64, hold_to_rule

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class Call(Case):
    """A case on one backend. Calling it proves that the backend ran."""

    backend: str = "fused"
    device: torch.device = DEVICE

    @property
    def half(self):
        return runnable(self, self.device, self.backend)[-1]

    def __call__(self, arguments, wrap=lambda operator: operator):
        with forced(self.backend) as ran:
            outputs = wrap(function(self))(**arguments)
        assert self.backend in dict(ran).values()
        return outputs


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: f"{case.name}, {case.backend}")


CASES = [Call(**vars(case), backend=b, device=d) for case in all_cases() for b, d in backends(case, DEVICE).items()]
TYPICAL = [case for case in CASES if case.batched and not case.gpu_only]
typical, kernels = each(TYPICAL), each([case for case in TYPICAL if case.backend == "fused"])
# Where an operator's scratch space dwarfs a tiny sample, a full-sized one is repeated instead.
REPEATABLE = {c.operator: c for c in sorted(CASES, key=lambda c: c.gpu_only) if c.batched and c.backend == "fused"}
del REPEATABLE["contrastive_loss"]  # its output has no batch axis


def draw(case, dtype=torch.float32, device=None):
    return draw_arguments(case, dtype, device or case.device)


def run(case, arguments, incoming=incoming_gradient):
    return differentiate(case(arguments), arguments, incoming)


@cache
def baseline(case):
    return run(case, draw(case))


def tensors(arguments):
    return {name: x for name, x in arguments.items() if isinstance(x, Tensor)}


def changed(arguments, change, names=None):
    return arguments | {
        name: change(x.detach()).requires_grad_(x.requires_grad)
        for name, x in tensors(arguments).items()
        if names is None or name in names
    }


def assert_same_bits(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0, check_device=False)


def assert_accurate(case, outputs, arguments, dtype=torch.float32, incoming=incoming_gradient):
    assert [error for error in assess(case, dtype, outputs, arguments, incoming) if not error.passed] == []


def test_every_operator_has_a_reference_and_rows():
    for name in ops.__all__:
        assert inspect.signature(getattr(ops, name)) == inspect.signature(getattr(reference, name)), name
    assert {case.operator for case in TYPICAL if case.fusion is None} == set(ops.__all__)
    assert {case.operator for case in TYPICAL} == set(OPERATORS)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        pytest.param(case, dtype, id=f"{case.name}, {case.backend}, {dtype}")
        for case in CASES
        for dtype in runnable(case, case.device, case.backend)
    ],
)
def test_accuracy(case, dtype, poisoned):
    verdict = check(case, dtype, case.device, case.backend)
    assert verdict.passed, verdict.fault or verdict.worst


@typical
def test_empty_batch(case, poisoned):
    arguments = changed(draw(case), lambda x: x[:0], case.batched)
    result = run(case, arguments)
    for name, x in tensors(arguments).items():
        if x.requires_grad:
            assert_same_bits(result[f"d{name}"], torch.zeros_like(x))
    assert result["out"].shape[1:] == baseline(case)["out"].shape[1:]
    assert result["out"].numel() == 0 or result["out"].ndim == 0


def scattered(x):
    """The same values with the axes reversed in memory, gaps between them and an odd offset."""
    if x.ndim == 0:
        return x
    storage = x.new_full((*x.shape[:0:-1], 2 * x.shape[0] + 1), torch.nan if x.is_floating_point() else 1)
    return storage[..., 1::2].permute(*reversed(range(x.ndim))).copy_(x)


@typical
def test_any_strides_and_nothing_is_changed(case, poisoned):
    arguments, incoming = changed(draw(case), scattered), []

    def scattered_gradient(y):
        incoming.append(scattered(incoming_gradient(y)))
        return incoming[-1]

    assert_accurate(case, case(arguments), arguments, incoming=scattered_gradient)
    for name, x in tensors(draw(case)).items():
        if name not in case.buffers:
            torch.testing.assert_close(arguments[name], x, rtol=0, atol=0, equal_nan=True)
    assert_same_bits(incoming, [incoming_gradient(gradient) for gradient in incoming])


@typical
def test_expanded_gradients(case):
    arguments = draw(case)
    assert_accurate(case, case(arguments), arguments, incoming=lambda y: y.new_ones(()).expand_as(y))


@typical
def test_autocast(case):
    arguments = draw(case, case.half)
    with torch.autocast(case.device.type, case.half):
        outputs = case(arguments)
    assert_accurate(case, outputs, arguments, case.half)


@typical
def test_compiles_as_one_graph(case):
    torch.compiler.reset()
    # Inductor needs a C++ build for each CPU graph; the tracing that could fail is the same without it.
    compiler = "inductor" if case.device.type == "cuda" else "aot_eager"
    arguments, before = draw(case), launches.total()
    outputs = case(arguments, lambda f: torch.compile(lambda **a: f(**a), fullgraph=True, backend=compiler))
    assert (launches.total() > before) == (case.backend == "fused")
    assert_accurate(case, outputs, arguments)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "fastfusion":
            self.calls[operator] = tree_map_only(Tensor, lambda x: x.detach().clone(), arguments)
        return operator(*arguments, **(options or {}))


@typical
def test_opcheck(case, monkeypatch):
    monkeypatch.setattr("fastfusion.backend._watched", lambda: False)  # or the recorder would get the reference
    with Recorder() as recorder:
        run(case, draw(case))
    assert len(recorder.calls) >= 2
    for operator, arguments in recorder.calls.items():
        checks = ["test_schema", "test_faketensor"]
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "Autograd"):
            checks.append("test_autograd_registration")
            arguments = (arguments[0].requires_grad_(), *arguments[1:])
        torch.library.opcheck(operator, arguments, test_utils=checks)


@typical
def test_checkpointing_gives_the_same_bits(case):
    arguments = draw(case)
    result = differentiate(checkpoint(lambda: case(arguments), use_reentrant=False), arguments)
    names = result.keys() - set(case.buffers)  # the forward pass ran twice, and updated them twice
    assert_same_bits({name: result[name] for name in names}, {name: baseline(case)[name] for name in names})


@typical
def test_offloading_may_change_the_strides_of_saved_tensors(case):
    arguments = draw(case)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        outputs = case(arguments)
    assert_accurate(case, outputs, arguments)


@typical
def test_inference_mode(case):
    with torch.inference_mode():
        output = as_tuple(case(changed(draw(case), torch.clone)))[0]
    assert_same_bits(output, baseline(case)["out"])


@typical
def test_frozen_inputs(case):
    arguments = draw(case)
    *frozen, live = [name for name, x in tensors(arguments).items() if x.requires_grad]
    for name in frozen:
        arguments[name].requires_grad_(False)
    assert_same_bits(run(case, arguments)[f"d{live}"], baseline(case)[f"d{live}"])


@typical
def test_a_second_derivative_raises(case):
    arguments = draw(case)
    x = next(x for x in tensors(arguments).values() if x.requires_grad)
    (gradient,) = torch.autograd.grad(as_tuple(case(arguments))[0].sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        (gradient.square().sum() + x.sum()).backward()


@typical
@pytest.mark.parametrize(
    "spoil",
    [lambda x: x.to(torch.complex64), lambda x: x.to("meta"), lambda x: x.flatten()[0]],
    ids=["dtype", "device", "shape"],
)
def test_bad_arguments_are_named_before_any_launch(case, spoil):
    before, names = launches.total(), list(tensors(draw(case)))
    for name in names:
        arguments = draw(case)
        arguments[name] = spoil(arguments[name].detach())
        if name == names[0] and arguments[name].is_meta:
            continue  # the first tensor decides the device, so another is named
        with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
            case(arguments)
    assert launches.total() == before


@pytest.mark.gpu
@kernels
def test_graph_replay_on_a_side_stream(case):
    arguments, graph, stream = draw(case), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        outputs = as_tuple(case(arguments))
        incoming = {y.shape: incoming_gradient(y) for y in outputs}
        assert_same_bits(differentiate(outputs, arguments), baseline(case))
        arguments = changed(draw(case), torch.ones_like)
    with capturing(graph, stream=stream):
        result = run(case, arguments, lambda y: incoming[y.shape])
    for name, x in tensors(draw(case)).items():
        arguments[name].detach().copy_(x)
    graph.replay()
    assert_same_bits(result, baseline(case))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@kernels
def test_second_gpu(case):
    assert_same_bits(run(case, draw(case, device="cuda:1")), baseline(case))


def repeat(x, times):
    order = [0, *sorted(range(1, x.ndim), key=lambda axis: -x.stride(axis))]  # keeps the memory format
    return x.permute(order).repeat(times, *[1] * (x.ndim - 1)).movedim(list(range(x.ndim)), order)


@pytest.mark.gpu
@kernels
def test_a_new_batch_size_does_not_recompile(case, monkeypatch):
    import triton

    run(case, draw(case))
    compiled = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda src, **_: compiled.append(src.name))
    for times in (3, 16):
        run(case, changed(draw(case), partial(repeat, times=times), case.batched))
    run(case, changed(draw(case), lambda x: x[:1], case.batched))
    assert compiled == []


class Linear(torch.autograd.Function):
    """`there(x)`, with `back(gradient)` as its backward pass."""

    @staticmethod
    def forward(ctx, x, there, back):
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.back(gradient), None, None


def assert_the_last_repeat_is_accurate(case, times):
    """A repeated batch repeats its results, up to the last sample."""
    arguments = draw(case, case.half)
    many, last = partial(repeat, times=times), lambda x: x[-len(x) // times :].clone()
    repeats = {name: Linear.apply(arguments[name], many, last) for name in case.batched}
    outputs = tuple(Linear.apply(y, last, many) for y in as_tuple(case(arguments | repeats)))
    pairs = beside_float64(case, outputs, arguments, draw_arguments(case, case.half, case.device, torch.float64))
    by_sample = {name: pairs[name] for name in ("out", *(f"d{name}" for name in case.batched)) if name in pairs}
    assert [error for error in hold_to_rule(case, case.half, by_sample) if not error.passed] == []


@each([case for case in TYPICAL if "norm" in case.operator or case.backend == "cpu"])
def test_a_repeated_batch(case):
    assert_the_last_repeat_is_accurate(case, 2)


@pytest.mark.gpu
@each(REPEATABLE.values())
def test_more_than_65535_programs_and_2_to_the_31_elements(case):
    if torch.cuda.get_device_properties(DEVICE).total_memory < 70 * 2**30:
        pytest.skip("needs 70 GiB of GPU memory")
    arguments = draw(case, case.half)
    out = as_tuple(case(arguments))[0]
    largest = max(out.numel(), *(arguments[name].numel() for name in case.batched))
    assert_the_last_repeat_is_accurate(case, max(2**31 // largest + 2, 1 if case.gpu_only else 65536 // len(out) + 1))
    torch.cuda.empty_cache()
