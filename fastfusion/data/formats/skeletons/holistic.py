"""MediaPipe Holistic's landmarks in flat rows: a body, two hands and perhaps a face, which users join in any order."""

import itertools

import numpy as np

_BODY, _HANDS, _FACE = 33 * 4, 2 * 21 * 3, 468 * 3  # only the body has visibilities
_WRIST_DEPTH = 1e-3  # a hand's depths are measured from its wrist


def body_and_hands(rows: np.ndarray) -> np.ndarray | None:
    """[T,75,3], or None if the rows are something else."""
    if (face := rows.shape[1] - _BODY - _HANDS) not in (0, _FACE):
        return None
    readings = []
    for sizes in itertools.permutations(filter(None, (_BODY, face, _HANDS))):
        parts = dict(zip(sizes, np.split(rows, np.cumsum(sizes)[:-1], 1), strict=True))
        body, hands = parts[_BODY].reshape(-1, 33, 4), parts[_HANDS].reshape(-1, 42, 3)
        # A part that is not seen is all zeros. Read in fours, the others give depths for visibilities.
        visibility, seen = body[..., 3], (body[..., 0] != 0).all(1)
        if not ((visibility < 0) | (visibility > 1)).any() and (seen | ~body.any((1, 2))).all():
            readings.append((not seen.any(), bool((np.abs(hands[:, ::21, 2]) > _WRIST_DEPTH).any()), body, hands))
    if not readings:
        return None
    *_, body, hands = min(readings, key=lambda reading: reading[:2])
    return np.hstack([body[..., :3], hands])
