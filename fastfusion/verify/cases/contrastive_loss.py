"""Cases for the contrastive loss."""

from functools import partial
from typing import Any

import torch

from fastfusion.verify.case import FLOAT32, Case


def _draw(batch: int, pairs: int, left_out: float | None = None) -> dict[str, Any]:
    similarity = torch.rand(batch, pairs) * 2 - 1
    if left_out is None:
        return {"similarity": similarity}
    valid = torch.rand(batch, pairs) < 0.7
    return {"similarity": similarity.masked_fill(~valid, left_out), "valid": valid}


_case = partial(Case, "contrastive_loss")

CASES = [
    _case("small", partial(_draw, 2, 3, 0.0), batched=("similarity", "valid"), compiled_offline=FLOAT32),
    _case("one pair", partial(_draw, 1, 1)),
    _case("around the knee", lambda: {"similarity": torch.tensor([[-1.0, 0.0, 0.0999], [0.1, 0.1001, 1.0]])}),
    _case("NaN in the pairs left out", partial(_draw, 13, 2, torch.nan)),
    _case("no valid pair", lambda: {**_draw(3, 2), "valid": torch.zeros(3, 2, dtype=torch.bool)}),
    _case("one past a tile", partial(_draw, 4097, 1)),
]
