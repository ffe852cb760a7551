import itertools

import numpy as np
import pytest

from fastfusion.inference.timelines.decoder import IDLE, Decoder, decode

STATES = 7  # idle, and two actions
DECODING = {
    "shares": [1 / STATES] * STATES,
    "lengths": [6, 20],
    "spreads": [0.3, 0.3],
    "follows": [[0, 0.5, 0.5], [0.6, 0.2, 0.2], [0.5, 0.3, 0.2]],
    "evidence": 0.5,
    "switch_cost": 0,
    "idle_bonus": 0,
    "threshold": 0,
}


def sure_of(states, confidence=0.94):
    return np.where(np.eye(STATES, dtype=bool)[states], confidence, (1 - confidence) / (STATES - 1))


def action(number, middle=2):
    return [1 + 3 * number] * 2 + [2 + 3 * number] * middle + [3 + 3 * number] * 2


def found(probabilities, **changes):
    segments = decode(probabilities, DECODING | changes)
    return [(round(s.start), round(s.end), s.action) for s in segments if s.action != IDLE]


def test_the_same_action_twice_in_a_row_is_two_segments():
    assert found(sure_of([0] * 5 + action(0) * 2 + [0] * 5)) == [(5, 11, 0), (11, 17, 0)]


def test_an_action_far_longer_than_in_training_stays_whole():
    assert found(sure_of([0] * 5 + action(0, 2000) + [0] * 5)) == [(5, 2009, 0)]


def test_a_flicker_neither_splits_an_action_nor_makes_one():
    states = [0] * 5 + [2] + [0] * 5 + action(1, 20) + [0] * 5
    states[20] = 0
    assert found(sure_of(states)) == [(11, 35, 1)]


def test_a_recording_may_begin_and_end_within_an_action():
    assert found(sure_of(action(1, 20)[8:] + [0] * 5 + action(1, 20)[:-8])) == [(0, 16, 1), (21, 37, 1)]


def test_no_action_spans_a_gap():
    probabilities = sure_of(action(1, 50))
    probabilities[25:28] = np.nan
    assert found(probabilities) == [(0, 25, 1), (28, 54, 1)]


def test_a_boundary_lies_where_the_evidence_crosses():
    probabilities = sure_of([0] * 5 + action(0) + [0] * 5)
    probabilities[4, :2], probabilities[5, :2] = (0.6, 0.3), (0.1, 0.8)  # odds of 2 and 1/8
    assert decode(probabilities, DECODING)[1].start == pytest.approx(4.75)


def test_the_threshold_turns_an_unsure_segment_into_idle_time():
    probabilities = np.concatenate([sure_of([0] * 5 + action(0), 0.99), sure_of([0] * 5 + action(1, 20), 0.6)])
    assert len(found(probabilities)) == 2
    assert found(probabilities, threshold=0.9) == [(5, 11, 0)]


def test_an_action_that_training_never_showed_is_not_invented():
    probabilities = np.tile([0.7] + [0.05] * 6, (60, 1))
    assert found(probabilities, shares=[0.4, 0.2, 0.2, 0.2, 0, 0, 0]) == []


def merit(segments, evidence):
    """Of segments (start, end, kind) that cover all steps, by trying each place for each change of phase."""
    total, before = 0.0, 0
    for start, end, kind in segments:
        if kind or before:
            total += np.log(DECODING["follows"][before][kind])
        before = kind
        if not kind:
            total += evidence[start:end, 0].sum()
            continue
        shortfall = min(np.log((end - start) / DECODING["lengths"][kind - 1]), 0) / 0.3
        orders = (
            phases
            for phases in itertools.combinations_with_replacement(range(3), end - start)
            if (phases[0] == 0 or start == 0) and (phases[-1] == 2 or end == len(evidence)) and 2 not in np.diff(phases)
        )
        sums = [evidence[np.arange(start, end), 3 * kind - 2 + np.array(phases)].sum() for phases in orders]
        total += max(sums, default=-np.inf) - min(shortfall**2 / 2, 8)
    return total


def accounts(start, end, before=-1):
    if start == end:
        yield []
    for stop, kind in itertools.product(range(start + 1, end + 1), range(3)):
        if (kind or before) and (not kind or stop - start > 2 or start == 0 or stop == end):
            yield from ([(start, stop, kind), *rest] for rest in accounts(stop, end, kind))


@pytest.mark.parametrize("seed", range(4))
def test_it_finds_the_best_of_all_accounts(seed):
    probabilities = np.random.default_rng(seed).dirichlet([0.4] * STATES, 8).clip(1e-3)
    best = max(accounts(0, 8), key=lambda segments: merit(segments, 3 * np.log(probabilities)))
    assert found(probabilities, evidence=3) == [(start, end, kind - 1) for start, end, kind in best if kind]


def test_a_bounded_memory_still_knows_where_a_long_action_began():
    decoder = Decoder(DECODING, memory=10)
    for row in sure_of([0] * 5 + action(0, 300) + [0] * 5):
        decoder.push(row)
    assert [(round(s.start), round(s.end), s.action) for s in decoder.segments()] == [(5, 309, 0), (309, 314, IDLE)]
    assert len(decoder._history) <= 20
