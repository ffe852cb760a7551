"""Ragged sensor clips to standardised windows, in one launch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastfusion.data import _native
from fastfusion.data.loading.dataset import Clips
from fastfusion.data.sampling.native import Device, Indices, Key, PlacedStore
from fastfusion.errors import InputError
from fastfusion.settings import check_range


class InertialSampler:
    """Cuts windows from the inertial data of `clips`. Keys, devices and `resident` are as in `SkeletonSampler`.

    Args:
        mean, std: for each channel, from `clips.inertial.channel_statistics` of the training split.
        rotation: radians each way. One rotation for each clip turns every three consecutive channels.
        scale: each clip's channels get gains within 1 ± scale.
        noise: in standard deviations of the channel.
    """

    def __init__(
        self,
        clips: Clips,
        mean: Sequence[float] | np.ndarray,
        std: Sequence[float] | np.ndarray,
        *,
        rotation: float = 0.0,
        scale: float = 0.0,
        noise: float = 0.0,
        device: Device = "cpu",
        dtype: torch.dtype = torch.float32,
        resident: bool | None = None,
    ) -> None:
        if clips.inertial is None:
            raise InputError("the clips have no inertial data")
        self.channels = clips.inertial.channels
        if not np.shape(mean) == np.shape(std) == (self.channels,) or not (np.asarray(std) > 0).all():
            raise ValueError(f"mean and std must have {self.channels} values each, and std must be positive")
        for name, amount in (("rotation", rotation), ("scale", scale), ("noise", noise)):
            check_range(name, amount, 0)
        if rotation and self.channels % 3:
            raise InputError(f"rotating sensors needs x, y, z triples, but there are {self.channels} channels")
        self._store = PlacedStore(clips.inertial, device, dtype, resident)
        self._scaling = np.array(mean), np.array(std)
        self._amounts = {"rotation": rotation, "scale": scale, "noise": noise}
        self._configure()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_tables", "_settings")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._configure()

    def _configure(self) -> None:
        mean, std = self._tables = [self._store.constant(values, torch.float32) for values in self._scaling]
        self._settings = _native.InertialSettings(mean=mean.data_ptr(), deviation=std.data_ptr(), **self._amounts)

    @property
    def capturable(self) -> bool:
        return self._store.on_gpu

    def windows(
        self,
        indices: Indices,
        times: np.ndarray | Tensor,
        window: int = 100,
        stride: int = 1,
        key: Key = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """[B,steps,window,C]: consecutive samples around each of the relative `times` [B,steps]."""
        sizes = {"B": len(indices), "S": times.shape[-1], "T": window, "C": self.channels}
        return self._store.sample(self._settings, sizes, indices, key, out, times, stride)
