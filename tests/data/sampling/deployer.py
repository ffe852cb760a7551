"""Follows an exported model's notes, taking every number and formula from their words.

Between the sentences, a clip is [..., P,T,V,C] with NaN for an absent person.
"""

import re

import numpy as np


def follow(sentences, x, axes=3, steps=1):
    def minus(a, b):
        confidence = (a + b) / 2 if "A confidence becomes the mean of the two" in sentence else a - b
        return np.concatenate([(a - b)[..., :axes], confidence[..., axes:]], -1)

    def take(numbers):
        return np.moveaxis(x[:, np.asarray(numbers, int)], 0, -4)

    for sentence in sentences:
        n, last = x.shape[-3], re.search(r"for [iw] = 0 to (\d+)", sentence)
        i = last and np.arange(int(last[1]) + 1)
        if found := re.match(r"Take the mean of the joints (\[.*?\]).* Pad to (\d+) person", sentence):
            x = np.concatenate([x, np.zeros((int(found[2]), *x.shape[1:]))])[: int(found[2])]
            present = x.any((2, 3))
            x[..., :axes] -= x[present][0, value(found[1]), :axes].mean(0)
            x[~present] = np.nan
        elif sentence.startswith("Map each axis linearly to [-1, 1]"):
            low, high = (extreme(x[..., :axes], (0, 1, 2)) for extreme in (np.nanmin, np.nanmax))
            x[..., :axes] = (2 * x[..., :axes] - low - high) / np.maximum(high - low, 1e-6)
        elif found := re.match(r"Of the n frames, take frame (.*) for i", sentence):
            x = take(value(found[1], i=i, n=n))
        elif found := re.match(r"Make (\d+) views.* takes frame (.*) for i", sentence):
            x = take(value(found[2], i=i, n=n, v=np.arange(int(found[1]))[:, None]))
        elif found := re.search(r"drop (.*) at each end.* m to (\d+) .* at position (.*), clamped", sentence):
            m = n - 2 * (dropped := int(value(found[1], n=n)))
            x = interpolated(x[:, dropped : n - dropped], value(found[3], i=np.arange(int(found[2])), m=m))
        elif found := re.match(r"For each step take the \w+ (.*) for w", sentence):
            centre = np.floor((np.arange(steps)[:, None] + 0.5) * n / steps)
            whole, x = x, take(value(found[1], centre=centre, w=i).clip(0, n - 1))
        elif found := re.match(r"To the window of step s, of S steps, append the samples (.*) for i", sentence):
            numbers = value(found[1], s=np.arange(steps)[:, None], S=steps, i=i, n=whole.shape[-3])
            x = np.concatenate([x, np.moveaxis(whole[:, numbers.astype(int)], 0, -4)], -3)
        elif found := re.match(r"Subtract from each joint its parent; the parents are (\[.*\])", sentence):
            x = minus(x, x[..., value(found[1]), :])
        elif sentence.startswith("Replace each frame that was taken by the next minus itself, and the last by zeros"):
            x = minus(np.concatenate([x[..., 1:, :, :], np.nan * x[..., :1, :, :]], -3), x)
        elif found := re.match(r"Subtract (\[.*\]) from the channels, and divide by (\[.*\])", sentence):
            x = (x - value(found[1])) / value(found[2])
        else:
            wanted = re.fullmatch(r"Arrange the result as \[batch, (.*)\]\.", sentence)[1].split(", ")
            held = [wanted[0], "person", "frame", "joint", "channel"][-x.ndim :]
            if "sample" in wanted:
                x, held = x[:, 0, :, 0], ["step", "sample", "channel"]
            x = np.nan_to_num(x).transpose([held.index(axis) for axis in wanted]).astype(np.float32)
    return x


def value(formula, **names):
    """The margin keeps a whole number from being rounded to just below itself."""
    return eval(formula, {"floor": lambda number: np.floor(number + 1e-9)}, names)


def interpolated(x, positions):
    before, share = np.divmod(positions.clip(0, x.shape[1] - 1) + 1e-9, 1)
    before = before.astype(int)
    after = np.minimum(before + 1, x.shape[1] - 1)
    blend = x[:, before] * (1 - share[:, None, None]) + x[:, after] * share[:, None, None]
    return np.where(np.isnan(blend), x[:, np.where(share < 0.5, before, after)], blend)
