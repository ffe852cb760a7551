"""Which clips each step trains on."""

import numpy as np

from fastfusion.recipes.recipe import Recipe


def steps_per_epoch(recipe: Recipe, clips: int) -> int:
    if recipe.timeline.enabled:  # its clips are the windows that were drawn for all the epochs
        clips //= recipe.epochs
    return max(recipe.passes * clips // recipe.batch_size, recipe.min_steps_per_epoch)


def epoch_order(recipe: Recipe, clips: np.ndarray, labels: np.ndarray, epoch: int) -> np.ndarray:
    """[steps, batch] indices taken from `clips`: a pure function of the seed and the epoch, so resuming repeats it."""
    random = np.random.default_rng([recipe.seed, epoch])
    length = steps_per_epoch(recipe, len(clips)) * recipe.batch_size
    if recipe.balanced_sampling:
        classes = random.permutation(np.unique(labels[clips]))
        share = -(-length // len(classes))
        by_class = [_shuffled_passes(clips[labels[clips] == label], share, random) for label in classes]
        order = random.permutation(np.stack(by_class, axis=1).ravel()[:length])
    else:
        order = _shuffled_passes(clips, length, random)
    return order.reshape(-1, recipe.batch_size)


def _shuffled_passes(clips: np.ndarray, length: int, random: np.random.Generator) -> np.ndarray:
    passes = -(-length // len(clips))
    return random.permuted(np.tile(clips, (passes, 1)), axis=1).ravel()[:length]
