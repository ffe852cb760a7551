"""Reads each step's figures from the GPU a few steps late, so that the host never drains its queue."""

from collections import deque
from collections.abc import Iterator

import torch

STEPS_AHEAD = 4


class Readings:
    def __init__(self) -> None:
        self._pending: deque[tuple[torch.Tensor, torch.cuda.Event | None]] = deque()

    def put(self, figures: torch.Tensor) -> None:
        on_host = figures.to("cpu", non_blocking=True)
        self._pending.append((on_host, torch.cuda.current_stream().record_event() if figures.is_cuda else None))

    def take(self, *, drain: bool) -> Iterator[list[float]]:
        """The figures that are due, oldest first. The delay is fixed, so all processes see a step at the same point."""
        while self._pending:
            figures, copied = self._pending[0]
            if copied is not None:
                if not drain and len(self._pending) <= STEPS_AHEAD:
                    return
                copied.synchronize()
            self._pending.popleft()
            yield figures.tolist()
