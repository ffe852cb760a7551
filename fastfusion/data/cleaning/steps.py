"""What a step of cleaning is. Training, prediction and an exported model's notes all use the same lists of them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from fastfusion.data.cleaning.actors import Body
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.recording import Recording
from fastfusion.errors import InputError

_LARGEST_VALUE = 1e9


@dataclass
class Draft:
    """A clip on its way through the steps. `anomalies` counts what they mend."""

    recording: Recording
    anomalies: Counter[str]
    bodies: list[Body] = field(init=False)
    values: np.ndarray = field(init=False)

    def check_magnitude(self) -> None:
        if (largest := np.abs(self.values).max()) > _LARGEST_VALUE:
            origin = self.recording.origin
            raise InputError(f"{origin}: {largest:.3g} is too large for a measurement; is it a timestamp?")


@dataclass(frozen=True)
class Step(ABC):
    format: ClipFormat

    @abstractmethod
    def apply(self, draft: Draft) -> None: ...

    @abstractmethod
    def describe(self) -> str:
        """What `apply` does, for someone who must repeat it outside fastfusion."""


def clean(recording: Recording, steps: Iterable[Step], anomalies: Counter[str]) -> np.ndarray:
    """float32 [P,T,V,C], all finite, with zeros where a body is absent. Inertial data is [1,T,1,C]."""
    draft = Draft(recording, anomalies)
    for step in steps:
        step.apply(draft)
    return draft.values
