"""Every operator under the tools that follow PyTorch's own operators, and with a subclass in any argument."""

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

from fastfusion import ops, use_backend
from fastfusion.ops._dispatch import forced
from fastfusion.verify import all_cases
from fastfusion.verify.calls import as_tuple, draw_arguments, function, literal

TYPICAL = {case.operator: case for case in reversed(all_cases()) if case.batched and not case.gpu_only}
PUBLIC = {name: case for name, case in TYPICAL.items() if name in ops.__all__}
each_operator = pytest.mark.parametrize("case", PUBLIC.values(), ids=PUBLIC)


def draw(case, device="cpu"):
    arguments = draw_arguments(case, torch.float32, device)
    return {name: x.detach() if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}


@each_operator
def test_a_subclass_in_any_argument_gets_the_reference(case):
    expected = as_tuple(literal(case)(**draw(case)))[0]
    for name in (name for name, x in draw(case).items() if isinstance(x, torch.Tensor) and name not in case.buffers):
        arguments = draw(case)
        for wrapped in (name, *case.buffers):
            if (x := arguments.get(wrapped)) is not None:
                arguments[wrapped] = TwoTensor(x, x.clone())
        with forced("cpu") as ran:
            y = as_tuple(function(case)(**arguments))[0]
        assert "cpu" not in dict(ran).values()
        assert_close(y.b, expected)


def test_the_fused_backend_refuses_a_subclass(device):
    x, bias = torch.randn(2, 3, device=device), torch.randn(3, device=device)
    with use_backend("fused"), pytest.raises(RuntimeError, match="subclass"):
        ops.bias_act(x, TwoTensor(bias, bias))


class Call(torch.nn.Module):
    def __init__(self, case, device):
        super().__init__()
        self.case, self.fixed = case, draw(case, device)

    def forward(self, batched):
        return function(self.case)(**{**self.fixed, **batched})


@each_operator
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tool", ["export", "jit.trace", "fx"])
def test_a_trace_holds_for_any_batch_size(case, tool, device):
    call = Call(case, device)
    few, more = ({name: torch.cat([call.fixed[name]] * times) for name in case.batched} for times in (2, 3))
    with use_backend("fused"):
        if tool == "export":
            shapes = {name: {0: torch.export.Dim("batch")} for name in few}
            traced = torch.export.export(call, (few,), dynamic_shapes=[shapes]).module()
        elif tool == "jit.trace":
            traced = torch.jit.trace(call, (few,), check_trace=False)
            assert "fastfusion::" not in str(traced.inlined_graph)
        else:
            traced = torch.fx.symbolic_trace(call, {"batched": dict.fromkeys(few, torch.fx.PH)})
    assert_close(traced(more), use_backend("reference")(call)(more))
