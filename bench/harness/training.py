"""A classifier's training step, and the check that its gradients are right."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastfusion.bench.harness.problem import relative_error
from fastfusion.bench.harness.timing import Work


class Outcome(NamedTuple):
    logits: Tensor
    gradients: dict[str, Tensor]

    def errors(self, truth: "Outcome") -> tuple[float, float]:
        """Of the logits, and of all the gradients as one vector."""
        result, exact = (torch.cat([g.flatten() for g in side.gradients.values()]) for side in (self, truth))
        return relative_error([self.logits], [truth.logits]), relative_error([result], [exact])


@dataclass(frozen=True)
class Training:
    model: nn.Module
    forward: Callable[[], Tensor]
    labels: Tensor
    dtype: torch.dtype

    def _differentiate(self) -> Tensor:
        self.model.zero_grad()
        with torch.autocast(self.labels.device.type, self.dtype, enabled=self.dtype != torch.float32):
            logits = self.forward()
        F.cross_entropy(logits.float(), self.labels).backward()
        return logits.detach()

    def outcome(self) -> Outcome:
        logits, weights = self._differentiate(), self.model.named_parameters()
        return Outcome(logits, {name: torch.zeros_like(w) if w.grad is None else w.grad.clone() for name, w in weights})

    def step(self) -> Work:
        """Forward, loss, backward and Nesterov SGD."""
        weights = self.model.parameters()
        optimiser = torch.optim.SGD(weights, 1e-3, momentum=0.9, weight_decay=5e-4, nesterov=True, fused=True)

        def step() -> None:
            self._differentiate()
            optimiser.step()

        return step


def judge(result: Outcome, plain: Outcome, truth: Outcome) -> tuple[bool, str]:
    """Whether `result` is right, and by how much it is off.

    At random weights, rounding grows through the blocks. So the bound follows `plain`, which is eager PyTorch in the
    same precision.
    """
    errors, usual = result.errors(truth), plain.errors(truth)
    note = f"logits off by {errors[0]:.1%} (eager {usual[0]:.1%}), gradient by {errors[1]:.1%} (eager {usual[1]:.1%})"
    if all(error <= 1.5 * loss + 0.01 < torch.inf for error, loss in zip(errors, usual, strict=True)):
        return True, note
    off = {name: (g - truth.gradients[name]).norm().nan_to_num(torch.inf) for name, g in result.gradients.items()}
    return False, f"{note}, most in {max(off, key=lambda name: off[name].item())}"
