"""Against PyTorch's own function, and the choice between its kernels and ours."""

from random import Random
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as torchs
from torch.testing import assert_close

from fastfusion import ops, reference
from fastfusion.ops import _versus_torch
from fastfusion.ops._dispatch import forced, observing

ours, packed = ops.scaled_dot_product_attention, ops.scaled_dot_product_attention_packed
TINY = (200, 4, 6, 8)  # many such sequences are ours on a CPU


@pytest.fixture(autouse=True)
def measured_cpu(monkeypatch):
    monkeypatch.setattr(_versus_torch, "_LONGEST", {torch.float32: 1024, torch.bfloat16: 1024})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)


def with_gradients(function, *arguments, **options):
    torch.manual_seed(1)
    out = function(*arguments, **options)
    inputs = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
    return out, *torch.autograd.grad(out, inputs, torch.randn(out.shape).to(out), materialize_grads=True)


def chosen(function, *arguments, **options):
    with observing(lambda operator, form, *_: form):
        return function(*arguments, **options)


def random_call(seed, device):
    random = Random(seed)
    leading = [random.randint(1, 3) for _ in range(random.randint(0, 4))]
    queries, keys, size, values = (random.randint(1, limit) for limit in (20, 20, 9, 9))

    def broadcast(sizes, least):
        return [size if random.random() < 0.6 else 1 for size in sizes][random.randint(0, len(sizes) - least) :]

    def draw(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    of_keys, grouped = broadcast(leading, 0), bool(leading) and random.random() < 0.3
    if grouped:
        of_keys, leading = leading, [*leading[:-1], 2 * leading[-1]]
    shape = broadcast([*leading, queries, keys], 2)
    mask = random.choice([None, draw(*shape), torch.rand(shape, device=device) < 0.6])
    tensors = draw(*leading, queries, size), draw(*of_keys, keys, size), draw(*of_keys, keys, values)
    dropout_p = random.choice([0.0, 0.0, 0.4, 1.0]) if device.type == "cpu" else 0.0
    options = {"scale": random.choice([None, 0.7, 0.0, -1.0]), "enable_gqa": grouped}
    return (*tensors, mask, dropout_p, mask is None and random.random() < 0.5), options


@pytest.mark.parametrize(("backend", "calls"), [("reference", 100), ("cpu", 200), ("fused", 8)])
def test_random_calls_give_what_torch_gives_and_drop_the_same_weights(backend, calls, device, poisoned):
    for seed in range(calls):
        arguments, options = random_call(seed, device if backend == "fused" else torch.device("cpu"))
        with forced(backend) as ran:
            result = with_gradients(ours, *arguments, **options)
        assert ran == [("scaled_dot_product_attention", backend)]
        with sdpa_kernel(SDPBackend.MATH):
            assert_close(result, with_gradients(torchs, *arguments, **options), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("leading", [(), (2,), (2, 3), (100, 4), (2, 2, 3)])
def test_packed_calls_on_any_leading_axes(leading):
    qkv = torch.randn(*leading, 5, 3, 2, 4, requires_grad=True)
    bias = torch.randn(*leading[-1:], 2, 5, 5, requires_grad=True)
    expected = with_gradients(reference.scaled_dot_product_attention_packed, qkv, bias, 0.2)
    assert_close(with_gradients(packed, qkv, bias, 0.2), expected)
    with forced("cpu"):
        assert_close(with_gradients(packed, qkv, bias, 0.2), expected)


@pytest.mark.parametrize("shape", [(2, 5, 4, 2, 4), (5, 3, 4)])
def test_a_packed_call_that_goes_to_torch_is_still_checked(shape):
    with pytest.raises(ValueError, match="qkv must have shape"):
        packed(torch.randn(shape))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_the_output_has_the_strides_of_torchs(order):
    x = torch.empty_permuted(TINY, order).normal_()
    assert chosen(ours, x, x, x) == "cpu"
    assert ours(x, x, x).stride() == torchs(x, x, x).stride()


@pytest.mark.parametrize(
    ("query", "keys", "form"),
    [
        (TINY, 6, "cpu"),
        ((64, 3, 49, 32), 49, "cpu"),
        ((1, 12, 197, 64), 197, "cpu"),
        ((1, 4, 16, 32), 16, "original"),
        ((64, 8, 1, 64), 512, "original"),
        ((1, 4, 4096, 64), 4096, "original"),
        ((8, 8, 256, 128), 256, "original"),
        ((999, 4, 6, 8), 0, "original"),
    ],
)
def test_the_choice_on_a_cpu(query, keys, form):
    k = torch.zeros(()).expand(*query[:2], keys, query[3])
    assert chosen(ours, torch.zeros(()).expand(query), k, k) == form


@pytest.mark.parametrize(
    ("sizes", "plain", "capability", "expected"),
    [
        ((16384, 8, 3, 3, 64), True, (8, 0), True),
        ((512, 8, 128, 128, 64), True, (9, 0), True),
        ((512, 8, 128, 128, 64), True, (8, 0), False),
        ((8, 8, 8, 8, 64), True, (9, 0), False),
        ((8, 16, 4096, 4096, 64), True, (9, 0), False),
        ((4096, 3, 49, 49, 32), False, (9, 0), False),
        ((65536, 3, 49, 49, 32), False, (9, 0), True),
    ],
)
def test_the_choice_on_a_gpu(sizes, plain, capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    q = SimpleNamespace(is_cpu=False, dtype=torch.bfloat16, device="cuda")
    assert _versus_torch._wins(q, *sizes, plain) is expected


def test_asking_for_torchs_math_backend_gets_it_with_its_second_derivative():
    x = torch.randn(TINY, requires_grad=True)
    with sdpa_kernel(SDPBackend.MATH):
        (gradient,) = torch.autograd.grad(ours(x, x, x).sum(), x, create_graph=True)
    assert torch.autograd.grad(gradient.square().sum(), x)[0].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_what_only_torch_can_take(dtype):
    x = torch.randn(TINY)
    with torch.autocast("cpu", dtype):
        assert chosen(ours, x, x, x) == ("cpu" if dtype == torch.bfloat16 else "original")
        for mask in (None, torch.randn(6, 6), causal_lower_right(6, 6)):
            assert_close(ours(x, x, x, mask), torchs(x, x, x, mask), rtol=0.02, atol=0.02)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_nested_tensors_go_to_torch():
    x = torch.nested.nested_tensor([torch.randn(2, 3, 8), torch.randn(2, 5, 8)])
    assert_close(ours(x, x, x).unbind(), torchs(x, x, x).unbind())


@pytest.mark.parametrize(
    "options",
    [
        {"attn_mask": torch.ones(6, 7, dtype=torch.bool)},
        {"attn_mask": torch.ones(6, 6, dtype=torch.int64)},
        {"attn_mask": torch.ones(2, *TINY[:2], 6, 6)},
        {"dropout_p": 2.0},
        {"is_causal": "lower_right"},
        {"scale": "1"},
    ],
)
def test_a_wrong_call_gets_torchs_error_at_any_size(options):
    x = torch.randn(TINY)
    with pytest.raises((RuntimeError, TypeError)) as expected:
        torchs(x, x, x, **options)
    with pytest.raises(expected.type) as error:
        ours(x, x, x, **options)
    assert str(error.value)[:50] == str(expected.value)[:50]


def test_compiling_keeps_either_choice_and_export_keeps_torchs_operator():
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch in (300, 2):
        x, bias = torch.randn(batch, *TINY[1:], requires_grad=True), torch.randn(4, 6, 6, requires_grad=True)
        assert_close(with_gradients(compiled, x, x, x, bias), with_gradients(ours, x, x, x, bias), rtol=1e-4, atol=1e-4)

    class Attend(torch.nn.Module):
        def forward(self, qkv):
            return packed(qkv, mask)

    qkv, mask = torch.randn(100, 2, 6, 3, 4, 8), torch.randn(2, 4, 6, 6)
    program = torch.export.export(Attend(), (qkv,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert "aten.scaled_dot_product_attention" in str(program.graph)
    assert_close(program.module()(qkv[:3]), Attend()(qkv)[:3])
