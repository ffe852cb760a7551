"""Cases for MCANet's fusion."""

from functools import partial
from typing import Any

import torch

from fastfusion.verify.case import BFLOAT16, FLOAT32, Case


def _draw(*shape: int, mean: float = 0.0, deviation: float = 1.0) -> dict[str, Any]:
    """The modalities share a component, so that the cosines spread over most of (-1, 1)."""
    shared = torch.randn(shape[0], 1, *shape[2:]) * torch.randn(*shape[:3], 1)
    return {"x": mean + deviation * (torch.randn(shape) + shared)}


def _absent(*shape: int) -> dict[str, Any]:
    """NaN in the absent tokens, which include a sample's whole main modality and a whole step."""
    mask = torch.rand(shape[:3]) < 0.65
    mask[0, 0], mask[-1, :, -1] = False, False
    return {"x": _draw(*shape)["x"].masked_fill(~mask[..., None], torch.nan), "mask": mask}


def _some_tiny() -> dict[str, Any]:
    x = _draw(2, 3, 4, 16)["x"]
    x[0, 0, 0], x[0, 1, 1] = 0.0, 0.0
    x[1, 0, 2] *= 1e-10
    x[1, 2, 3] *= 1e-10
    return {"x": x}


_case = partial(Case, "align_modalities")

CASES = [
    _case("small", lambda: {**_draw(2, 3, 4, 16), "mask": torch.rand(2, 3, 4) < 0.8}, batched=("x", "mask")),
    _case("UCFFormer's grid", partial(_draw, 2, 3, 8, 512), compiled_offline=BFLOAT16),
    _case("one modality", partial(_draw, 2, 1, 3, 8)),
    _case("one step, 3 channels", partial(_draw, 3, 2, 1, 3)),
    _case("67 steps, 129 channels", partial(_draw, 2, 2, 67, 129)),
    _case("66 programs in a sample", partial(_draw, 1, 2, 66, 2049)),
    _case("16,384 channels", partial(_draw, 1, 2, 2, 16384), compiled_offline=FLOAT32),
    _case("absent tokens", partial(_absent, 3, 5, 7, 24), compiled_offline=BFLOAT16),
    _case("absent tokens, 71 steps", partial(_absent, 2, 3, 71, 96), compiled_offline=BFLOAT16),
    _case("mean 1,000", partial(_draw, 2, 3, 4, 64, mean=1000.0)),
    _case("constant", partial(_draw, 2, 3, 4, 16, mean=2.0, deviation=0.0)),
    _case("all zero", partial(_draw, 2, 3, 4, 16, deviation=0.0)),
    _case("norms below 1e-8", _some_tiny),
]
