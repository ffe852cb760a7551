"""What makes a run a timeline run. Its network classifies windows, and its classes are the states of a decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

IDLE = "(idle)"


def states_of(actions: Sequence[str]) -> tuple[str, ...]:
    """An action's middle has the action's own name, so that fine-tuning takes it over from a run on clips."""
    return IDLE, *(state for action in actions for state in (f"{action} (start)", action, f"{action} (end)"))


@dataclass(frozen=True)
class TimelinePlan:
    """A run's `facts["timeline"]`.

    Attributes:
        window, stride: in frames of the training data's main modality. Step k lasts from k × stride to the next, and
            its window has the same middle.
        decoding: see `Decoder`.
    """

    actions: list[str]
    window: int
    stride: int
    decoding: dict[str, Any]
