"""In 16-bit types, 7 and 49 tokens take the single-tile kernels, 67 the resident ones and 170 the streamed ones."""

from functools import partial
from typing import Any

import torch

from fastfusion import ops
from fastfusion.verify.case import BFLOAT16, Case, seeded

NAME = "scaled_dot_product_attention"


def _draw(
    query: tuple[int, ...],
    key: tuple[int, ...] | None = None,
    *,
    values: int | None = None,
    bias: tuple[int, ...] | None = None,
    mask: tuple[int, ...] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Without the key's shape, `query` is that of a packed call. A mask or a bias hides all from its first row."""
    if key is None:
        tensors = {"qkv": torch.randn(query)}
    else:
        value = torch.randn(*key[:-1], values or key[-1])
        tensors = {"query": torch.randn(query), "key": torch.randn(key), "value": value}
    if shape := bias or mask:
        shown = torch.rand(shape) < 0.8
        shown.view(-1, shape[-1])[0] = False
        options["attn_mask"] = torch.where(shown, 2 * torch.randn(shape), -torch.inf) if bias else shown
    return tensors | options


def row(label: str, *shapes: tuple[int, ...], offline: tuple[torch.dtype, ...] = (), **options: Any) -> Case:
    operator = NAME if len(shapes) == 2 else f"{NAME}_packed"
    call = seeded(getattr(ops, operator)) if "dropout_p" in options else None
    return Case(operator, label, partial(_draw, *shapes, **options), compiled_offline=offline, fusion=call)


def _padded_with_the_lowest(length: int) -> dict[str, Any]:
    """As Hugging Face's masks are. In a row that has nothing else, all keys get the same weight."""
    mask = torch.zeros(length, length).masked_fill(torch.ones(length, length).triu() > 0, torch.finfo().min * 0.99)
    return _draw((1, 1, length, 16), (1, 1, length, 16), attn_mask=torch.nn.Parameter(mask))


def _by_family(length: int) -> list[Case]:
    shape = (2, 2 if length < 32 else 1, length, 16)
    return [
        row(f"a shared bias, dropout, {length} tokens", shape, shape, bias=(shape[1], length, length), dropout_p=0.3),
        Case(NAME, f"a mask of the lowest number, {length} tokens", partial(_padded_with_the_lowest, length)),
    ]


CASES = [
    Case(
        NAME, "small", partial(_draw, (2, 2, 11, 16), (2, 2, 9, 16), bias=(2, 11, 9)), batched=("query", "key", "value")
    ),
    Case(f"{NAME}_packed", "small", partial(_draw, (2, 11, 3, 2, 16), bias=(2, 11, 11)), batched=("qkv",)),
    row("shifted windows", (2, 2, 49, 3, 2, 32), bias=(2, 2, 49, 49)),
    row("one sequence, causal", (21, 3, 2, 8), is_causal=True),
    row("no leading axes, a mask", (5, 8), (19, 8), mask=(5, 19)),
    row("one leading axis, a bias for each key", (3, 20, 8), (3, 18, 8), bias=(3, 1, 18)),
    row("four leading axes, broadcast", (2, 2, 1, 2, 5, 8), (2, 2, 1, 6, 8), bias=(2, 2, 1, 5, 6)),
    row("grouped heads, wider values", (2, 6, 5, 8), (2, 2, 7, 8), values=20, bias=(6, 5, 7), enable_gqa=True),
    row("narrower values, causal", (1, 2, 70, 40), (1, 2, 90, 40), values=12, is_causal=True),
    row("a negative scale, a mask of queries", (2, 2, 18, 8), (2, 2, 20, 8), mask=(2, 1, 18, 1), scale=-0.5),
    row("a bias, 530 keys, D = 128", (1, 1, 40, 128), (1, 1, 530, 128), bias=(40, 530), offline=BFLOAT16),
    *_by_family(7),
    *_by_family(67),
    *_by_family(170),
]
