"""Finding the few clips whose joints are in another order than those of the rest."""

import numpy as np

from fastfusion.data.core.anatomy import Anatomy, length_of
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.store import ClipStore

_FEWEST_CLIPS = 5
_UNLIKE = 0.22  # by how much the bones' shares of their total length differ from the usual ones, in sum
_RANDOM_LINES = 1.0  # their misfit


def odd_orders(store: ClipStore, form: ClipFormat) -> dict[int, str]:
    """The clips whose bones contradict the layout, each with the reason.

    Only those are measured in full whose bones are unlike the other clips' at the start, the middle and the end.
    """
    if len(clips := np.flatnonzero(store.frames)) < _FEWEST_CLIPS:
        return {}
    frames = (store.frames[clips, None] - 1) * np.arange(3) // 2
    poses = store.values[store.offsets[clips, None] + frames][..., : form.axes]
    bones = poses - poses[:, :, list(form.body.parents)]
    lengths = length_of(bones)
    shares = lengths / np.maximum(lengths.sum(-1, keepdims=True), 1e-9)
    usual = np.median(shares[:, 1], 0)
    differences = np.abs(shares - usual).sum(-1).min(1)
    whole = (shares[..., usual > 0] > 0).all((1, 2))  # a joint that is never seen was put on its parent
    reasons = {}
    for clip in clips[whole & (differences > max(_UNLIKE, 3 * np.median(differences)))].tolist():
        anatomy = Anatomy([store[clip][0, ..., : form.axes]])
        if reason := anatomy.contradiction(form.body):
            reasons[clip] = f"unlike in the other clips, {reason}"
        elif anatomy.misfit(form.body) > _RANDOM_LINES:
            reasons[clip] = f"unlike in the other clips, the joints do not form the bones of {form.body.name}"
    return reasons
