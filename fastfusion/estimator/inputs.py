"""From scikit-learn's X and y, in the containers that people use, to raw clips and class names."""

import os
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, column_or_1d

from fastfusion import data
from fastfusion.data.formats.signals import combine
from fastfusion.errors import InputError
from fastfusion.estimator.axes import USUAL, evident_axes, evident_modality, in_usual_order
from fastfusion.files import blaming
from fastfusion.settings import check_choice

Clip = dict[str, Any]
"""A clip's parts by modality: arrays, tables or paths."""
_UNNAMED = ""


def clips_in(X: Any) -> list[Clip]:
    if issparse(X):
        raise InputError("X is sparse, and clips must be dense arrays")
    if isinstance(X, pd.DataFrame):
        X = X.to_dict("records") if set(X.columns) <= set(data.MODALITIES) else X.to_numpy()
    elif isinstance(X, Mapping):
        raise InputError("X must have an item for each clip, as in [{'skeleton': ..., 'inertial': ...}, ...]")
    elif hasattr(X, "__array__") and not hasattr(X, "__iter__"):
        X = np.asarray(X)
    if isinstance(X, str | os.PathLike | data.Clips) or not np.iterable(X):
        raise InputError(f"X must be a list or an array of raw clips, not {type(X).__name__}")
    if not (clips := [_parts(f"clip {number}", clip) for number, clip in enumerate(X)]):
        raise InputError("X holds no clips")
    return clips


def settle_axes(clips: list[Clip], stated: Mapping[str, str]) -> dict[str, str]:
    """For each modality that the training clips have as arrays."""
    axes = dict(stated)
    if not stated and (unnamed := _arrays(clips, _UNNAMED)):
        modality = evident_modality(unnamed)
        axes[modality] = evident_axes(unnamed, modality)
    for modality in [modality for modality in USUAL if modality not in axes]:
        if arrays := _arrays(clips, modality):
            axes[modality] = evident_axes(arrays, modality)
    return axes


def raw_clips(clips: list[Clip], axes: Mapping[str, str], read: Collection[str] = data.MODALITIES) -> list[Clip]:
    """As `read_clips` takes them. Modalities that are not `read` are dropped from a clip that has another."""
    raw = []
    for number, clip in enumerate(clips):
        if _UNNAMED in clip:
            clip = {_modality(clip[_UNNAMED], axes, read): clip[_UNNAMED]}
        kept = [modality for modality in clip if modality in read] or list(clip)
        raw.append({m: _raw(f"clip {number}", clip[m], m, axes.get(m) or USUAL.get(m, "")) for m in kept})
    return raw


def encode_labels(y: Any) -> tuple[np.ndarray, list[str]]:
    """The distinct labels, sorted if they can be, and each clip's class name in a run."""
    if y is None:
        raise InputError("ActionClassifier requires y to be passed, but the target y is None")
    y = column_or_1d(y, warn=True)
    if (lacking := np.flatnonzero(pd.isna(y))).size:
        raise InputError(f"clip {lacking[0]}: has no label (y contains NaN or None)")
    if y.dtype.kind == "f":
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
    try:
        classes = np.unique(y)
    except TypeError:
        classes = pd.unique(y)
    names = {label: class_name(label) for label in classes}
    if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise InputError(f"y has different labels that are both written {twice[0]}")
    return classes, [names[label] for label in y]


def class_name(label: Any) -> str:
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)


def _parts(origin: str, clip: Any) -> Clip:
    if not isinstance(clip, Mapping):
        return {_UNNAMED: _part(origin, clip)}
    for modality in clip:
        check_choice(f"a key of {origin}", modality, data.MODALITIES)
    # A table's empty cell is NaN.
    given = {modality: part for modality, part in clip.items() if not (pd.api.types.is_scalar(part) and pd.isna(part))}
    if not given:
        raise InputError(f"{origin}: has no data")
    return {modality: _part(origin, part) for modality, part in given.items()}


def _part(origin: str, part: Any) -> Any:
    if isinstance(part, str | os.PathLike):
        return part
    with blaming(origin, ValueError, TypeError, what="is not an array of numbers"):
        if isinstance(part, pd.DataFrame):
            return part.astype(np.float64)
        array = np.asarray(part.detach().cpu() if hasattr(part, "detach") else part)
        array = array.astype(np.float64) if array.dtype == object else array
    if array.dtype.kind not in "fiu":
        raise InputError(f"{origin}: holds {array.dtype} values, not real numbers")
    return array


def _arrays(clips: list[Clip], key: str) -> list[np.ndarray]:
    return [np.asarray(clip[key]) for clip in clips if isinstance(clip.get(key), np.ndarray | pd.DataFrame)]


def _modality(part: Any, axes: Mapping[str, str], read: Collection[str]) -> str:
    if len(read) == 1:
        return next(iter(read))
    if isinstance(part, str | os.PathLike):
        return data.modality_of(os.fspath(part))
    return next(iter(axes)) if len(axes) == 1 else "skeleton" if part.ndim > 2 else "inertial"


def _raw(origin: str, part: Any, modality: str, axes: str) -> Any:
    if modality not in USUAL or isinstance(part, str | os.PathLike):
        return part
    names: tuple[str, ...] = ()
    if isinstance(part, pd.DataFrame) and all(isinstance(column, str) for column in part.columns):
        names, axes = tuple(part.columns), "TC" if modality == "inertial" else axes
    array = in_usual_order(origin, np.asarray(part), modality, axes)
    if modality == "skeleton":
        return array
    # Rows of NaN at the end pad clips of unequal lengths into one array.
    array = array[: np.flatnonzero(~np.isnan(array).all(1)).max(initial=0) + 1]
    return combine([data.Signal(origin, array, names=names)]) if names else array
