"""How CSA's kernels cut up a sample.

A program owns some lines (rows or columns) of one part's grid, for a block of groups, and walks along them. Sums along
a line then stay in each thread's registers. A tile is [units, lanes]: a unit is one group at one position, and a lane
is a channel of a group. Every load in a loop has that shape or [units, 1], which keeps the compiler to one register
layout, and so keeps barriers and shared memory out of the loops.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastfusion.backend import interpreting

# Rows of `summary` [B,parts,14,C]. The first nine are the means of x under each tap of the 3×3 window.
MEAN, RSTD, A2, GAIN, OFFSET = (tl.constexpr(row) for row in range(9, 14))
# Rows of its counterpart in the backward pass. The first nine are the gradients of the window sums.
DT_MEAN, SLOPE, D_MEAN_X2, D_GN_WEIGHT, DT_SUM = (tl.constexpr(row) for row in range(9, 14))
SUMMARY_ROWS = tl.constexpr(14)
ON_GPU = tl.constexpr(not interpreting())


class Tiling(NamedTuple):
    """Everything that a kernel knows at compile time."""

    channels: int
    c: int  # channels in a group
    lanes: int  # c rounded up to a power of two
    groups: int  # groups in a tile
    blocks: int  # tiles that cover the channels
    channels_last: bool
    parts: int
    joints: int  # joints in a frame; 0 for a plain CSA
    part_joints: tuple[int, ...]
    lines: int  # lines in a tile
    steps: int  # positions of each line in a tile
    prefetch: int  # rows that the loops ask L2 for in advance
    unroll: int  # of the loops without stores


@triton.jit
def locate(tiles: tl.tensor, T: tl.constexpr, REVERSED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's sample, part, tile of lines and block of groups.

    Consecutive kernels run in opposite orders, so each starts on the samples that the last one left in L2.
    """
    program = tl.num_programs(0) - 1 - tl.program_id(0) if REVERSED else tl.program_id(0)
    line_tile = program // T.blocks
    grid = line_tile // tiles
    return (grid // T.parts).to(tl.int64), grid % T.parts, line_tile % tiles, program % T.blocks


@triton.jit
def channels_of(block: tl.tensor, T: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A block's groups [1,G,1], its channels [1,G,lanes], and which of each exist."""
    group = block * T.groups + tl.arange(0, T.groups)[None, :, None]
    lane = tl.arange(0, T.lanes)[None, None, :]
    is_group = group < T.channels // T.c
    return group, group * T.c + lane, is_group, is_group & (lane < T.c)


@triton.jit
def units_of(block: tl.tensor, POSITIONS: tl.constexpr, T: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For a tile: each unit's position and group [units,1], the channels [units,lanes], and which of those exist."""
    unit, lane = tl.arange(0, POSITIONS * T.groups)[:, None], tl.arange(0, T.lanes)[None, :]
    group = block * T.groups + unit % T.groups
    is_group = group < T.channels // T.c
    return unit // T.groups, group, group * T.c + lane, is_group, is_group & (lane < T.c)


@triton.jit
def by_position(values: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """[units,n] -> [positions,groups,n]"""
    return tl.reshape(values, (values.shape[0] // T.groups, T.groups, values.shape[1]))


@triton.jit
def sum_steps(values: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """[units,lanes] -> [lines,groups,lanes]"""
    return tl.sum(tl.reshape(values, (T.lines, T.steps, T.groups, T.lanes)), 1)


@triton.jit
def prefetch(
    sample: tl.tensor,
    row: tl.tensor,
    token: tl.tensor,
    group: tl.tensor,
    mask: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    C: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Ask L2 for a row. Stores keep a loop's later loads from starting early, but this needs no register."""
    if ON_GPU:
        offsets = at(row, token, group * T.c, H, W, C, T)
        addresses = sample + tl.where(mask & (row < H), offsets, 0)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [addresses], tl.int32, is_pure=False, pack=1)


@triton.jit
def part_of(part: tl.tensor, H: tl.tensor, W: tl.tensor, T: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A part's first joint, joint count, width in columns and first line. Its rows come before its columns."""
    if T.joints == 0:
        return 0, W, W, 0
    else:  # noqa: RET505  Triton compiles what follows a return
        first, joints = 0, 0
        for index in tl.static_range(T.parts):
            first += tl.where(index < part, T.part_joints[index], 0)
            joints += tl.where(index == part, T.part_joints[index], 0)
        frames = W // T.joints
        return first, joints, frames * joints, part * H + frames * first


@triton.jit
def token_of(column: tl.tensor, first: tl.tensor, joints: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Where a part's column lies along the last axis of x."""
    return column if T.joints == 0 else column // joints * T.joints + first + column % joints


@triton.jit
def at(
    row: tl.tensor, token: tl.tensor, channel: tl.tensor, H: tl.tensor, W: tl.tensor, C: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """Offsets within one sample of a dense [B,C,H,W] tensor."""
    return (token * C + channel) + row * W * C if T.channels_last else (channel * H * W + token) + row * W


@triton.jit
def load_float(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, 0.0).to(tl.float32)


@triton.jit
def row_stride(W: tl.tensor, C: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    return W * C if T.channels_last else W


@triton.jit
def load_row(
    pointers: tl.tuple, masks: tl.tuple, row: tl.tensor, stride: tl.tensor, H: tl.tensor
) -> tuple[tl.tensor, ...]:
    """One row of three tiles, given by their pointers into the first row. Zeros below the grid."""
    return (
        load_float(pointers[0] + row * stride, masks[0] & (row < H)),
        load_float(pointers[1] + row * stride, masks[1] & (row < H)),
        load_float(pointers[2] + row * stride, masks[2] & (row < H)),
    )


@triton.jit
def load_vector(weights: tl.tensor, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """One part's vector of `weights` [parts,c], as [lanes]."""
    lane = tl.arange(0, T.lanes)
    return load_float(weights + part * T.c + lane, lane < T.c)


@triton.jit
def softmax_lanes(logits: tl.tensor, T: tl.constexpr) -> tl.tensor:
    logits = tl.where(tl.arange(0, T.lanes) < T.c, logits, -float("inf"))
    weights = tl.exp(logits - tl.max(logits, -1, keep_dims=True))
    return weights / tl.sum(weights, -1, keep_dims=True)


@triton.jit
def mix_lanes(
    values: tl.tensor, matrix: tl.tensor, IN_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    """Multiply each group by a c×c matrix. A dot is at least 16 wide, so small groups share a block-diagonal one."""
    WIDTH: tl.constexpr = max(T.lanes, 16)
    inputs, outputs = tl.arange(0, WIDTH)[:, None], tl.arange(0, WIDTH)[None, :]
    used = (inputs // T.lanes == outputs // T.lanes) & (inputs % T.lanes < T.c) & (outputs % T.lanes < T.c)
    weights = load_float(matrix + inputs % T.lanes * IN_STRIDE + outputs % T.lanes * OUT_STRIDE, used)
    rows = tl.reshape(values, (values.numel // WIDTH, WIDTH))
    return tl.reshape(tl.dot(rows, weights, input_precision="ieee"), values.shape)


@triton.jit
def gate_of(means: tl.tensor, weight: tl.tensor, bias: tl.tensor, part: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """σ(conv1x1(means))"""
    return tl.sigmoid(mix_lanes(means, weight + part * T.c * T.c, 1, T.c, T) + load_vector(bias, part, T))


@triton.jit
def load_taps(stencil: tl.tensor, part: tl.tensor, ROW: tl.constexpr, T: tl.constexpr) -> tuple[tl.tensor, ...]:
    """One row of the stencil: its left, middle and right taps."""
    first = part * 9 + ROW * 3
    return load_vector(stencil, first, T), load_vector(stencil, first + 1, T), load_vector(stencil, first + 2, T)


@triton.jit
def dot3(a: tl.tuple, b: tl.tuple, total: tl.tensor) -> tl.tensor:
    return total + a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
