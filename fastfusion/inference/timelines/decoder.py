"""From each step's probabilities of the states to the likeliest sequence of segments. It needs only numpy.

State 0 is idle time, and the states 1 + 3a to 3 + 3a are the start, the middle and the end of action a. A segment
passes through its three states in order, which is what parts the same action done twice in a row. The search is
Viterbi's, over each action, its phase and how long it has lasted.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

PHASES = 3
IDLE = -1
LONGEST_COUNTED = 256  # steps; a segment that has lasted this long is never too short
_SHORTNESS_LIMIT = 8.0  # so that clear evidence can still find an action that was cut short
_LEAST_PROBABILITY = 1e-4  # so that one window cannot overrule its neighbours


class Segment(NamedTuple):
    """`start` and `end` count steps, and step k lasts from k to k + 1. `action` may be `IDLE`."""

    start: float
    end: float
    action: int
    confidence: float


class _Step(NamedTuple):
    """Each array has idle time first, and then the actions."""

    starts: np.ndarray  # where the best segment of each kind that ends just before this step began
    before: np.ndarray  # what the best segment of each kind that begins with this step follows
    probabilities: np.ndarray
    evidence: np.ndarray  # of each state


class Decoder:
    """Takes steps one at a time. With `memory`, `segments` may look only that many steps back.

    `decoding` has these JSON values:
        shares: each state's share of the training windows.
        lengths, spreads: for each action, its median length in steps and the deviation of that length's logarithm.
        follows: the probability that a segment of each kind (row) is followed by one of each kind (column).
        evidence: the weight of one step against those.
        switch_cost: what each segment of an action costs.
        idle_bonus: what is added to the logarithm of idle time's probability.
        threshold: the confidence below which a segment counts as idle.
    """

    def __init__(self, decoding: Mapping[str, Any], memory: int | None = None) -> None:
        self.steps = 0
        self._weight, self._threshold = decoding["evidence"], decoding["threshold"]
        # Halfway between the network's probabilities, which hide rare states, and likelihoods, which invent them.
        shares = np.array(decoding["shares"])
        self._offsets = -0.5 * np.log(np.where(shares > 0, shares, 1))
        self._offsets[0] += decoding["idle_bonus"]
        self._follows = np.log(np.maximum(decoding["follows"], 1e-300))
        self._follows[:, 1:] -= decoding["switch_cost"]
        lengths, spreads = np.minimum(decoding["lengths"], LONGEST_COUNTED)[:, None], np.c_[decoding["spreads"]]
        ages = np.arange(1, max(int(lengths.max()), PHASES) + 2)
        # Only being short costs. If being long did, a walk of five minutes would be cut into usual lengths.
        self._shortness = np.minimum(0.5 * np.square(np.log(ages / lengths).clip(max=0) / spreads), _SHORTNESS_LIMIT)
        self._scores = np.full((PHASES, *self._shortness.shape), -np.inf)  # by phase, action and age
        self._starts = np.zeros(self._scores.shape, np.int64)
        self._idle, self._idle_start = 0.0, 0
        self._history: list[_Step] = []
        self._memory = memory

    def push(self, probabilities: np.ndarray) -> None:
        """NaN marks a step at which nothing was recorded, which no action can span."""
        if self._memory and len(self._history) >= 2 * self._memory:
            del self._history[: self._memory]
        if np.isnan(probabilities[0]):
            evidence, probabilities = np.full(len(self._offsets), -np.inf), np.zeros(len(self._offsets))
            evidence[0] = 0
        else:
            evidence = self._weight * (np.log(np.maximum(probabilities, _LEAST_PROBABILITY)) + self._offsets)
        # A recording, or a gap in it, may cut an action off in any phase.
        after_gap = not self._history or self._history[-1].evidence[1] == -np.inf
        exits, starts = self._exits(PHASES if evidence[1] == -np.inf else 1, self._shortness)
        moves = exits[:, None] + self._follows
        entries = moves.max(0)
        by_kind = np.append(probabilities[0], probabilities[1:].reshape(-1, PHASES).sum(1))
        self._history.append(_Step(starts, moves.argmax(0), by_kind, evidence))

        if entries[0] > self._idle:
            self._idle, self._idle_start = entries[0], self.steps
        self._idle += evidence[0]
        self._keep_better(np.s_[1:], np.s_[:-1])  # on to the next phase
        self._keep_better(np.s_[..., -2], np.s_[..., -1])  # the last age holds all that are older
        self._scores[..., 1:], self._starts[..., 1:] = self._scores[..., :-1], self._starts[..., :-1]
        self._scores[..., 0], self._starts[..., 0] = -np.inf, self.steps
        self._scores[: PHASES if after_gap else 1, :, 0] = entries[1:]
        self._scores += evidence[1:].reshape(-1, PHASES).T[..., None]
        self.steps += 1

    def segments(self, *, ended: bool = True, since: float = 0) -> list[Segment]:
        """The best account so far, back to the step `since`. Unless the recording has `ended`, the last may go on."""
        exits, starts = self._exits(PHASES, self._shortness * ended)
        first = self.steps - len(self._history)
        kind, end, border, found = int(exits.argmax()), self.steps, float(self.steps), []
        while end > max(first, since):
            start = int(starts[kind])
            step = self._history[max(start - first, 0)]
            before = int(step.before[kind])
            opening = start + self._shift(start - first, before, kind) if start > first else float(start)
            steps = self._history[max(start - first, 0) : end - first] if kind else [step]
            confidence = float(np.mean([own.probabilities[kind] for own in steps]))
            found.append(Segment(opening, border, kind - 1 if confidence >= self._threshold else IDLE, confidence))
            kind, end, border, starts = before, start, opening, step.starts
        return found[::-1]

    def _exits(self, phases: int, shortness: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each kind, the score and the start of the best segment that is now in one of its last `phases`."""
        scores = (self._scores[-phases:] - shortness).swapaxes(0, 1).reshape(len(shortness), -1)
        best = np.arange(len(scores)), scores.argmax(1)
        starts = self._starts[-phases:].swapaxes(0, 1).reshape(scores.shape)
        return np.append(self._idle, scores[best]), np.append(self._idle_start, starts[best])

    def _keep_better(self, own: Any, other: Any) -> None:
        self._starts[own] = np.where(self._scores[other] > self._scores[own], self._starts[other], self._starts[own])
        self._scores[own] = np.maximum(self._scores[own], self._scores[other])

    def _shift(self, row: int, before: int, after: int) -> float:
        """How far from the edge between two steps the evidence for the states on its sides is equal."""
        leaving, entering = PHASES * before, max(PHASES * after - 2, 0)
        pair = np.array([self._history[row - 1].evidence, self._history[row].evidence])
        if not np.isfinite(pair).all():
            return 0.0
        early, late = pair[:, leaving] - pair[:, entering]
        return float(early / (early - late) - 0.5) if early > 0 > late else 0.0


def decode(probabilities: np.ndarray, decoding: Mapping[str, Any]) -> list[Segment]:
    """The segments of a whole recording, from [steps, states] with NaN where nothing was recorded."""
    decoder = Decoder(decoding)
    for row in probabilities:
        decoder.push(row)
    return decoder.segments()
