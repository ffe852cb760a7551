"""The size of a task's model, and its arithmetic for one clip."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from fastfusion.backend import use_backend
from fastfusion.tasks.base import Task


def model_cost(task: Task) -> dict[str, int]:
    """Parameters, and the FLOPs of the literal formulas' products and convolutions, at two for a multiply-add."""
    model = task.build_model(pretrained=False).eval()
    # oneDNN runs an LSTM as one operator, which the counter does not know.
    with (
        use_backend("reference"),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        FlopCounterMode(display=False) as counter,
    ):
        task.logits(model, task.example_inputs(1))
    return {"parameters": sum(weight.numel() for weight in model.parameters()), "flops": counter.get_total_flops()}
