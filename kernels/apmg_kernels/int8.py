"""A linear layer in 8-bit integers: one pass rounds the tokens, and the product finishes each tile on the chip."""

import triton
import triton.language as tl
from torch import Tensor

from apmg_kernels.blocks import load_tile, store_tile
from apmg_kernels.gelu import gelu_and_slope
from apmg_kernels.launch import block, cover, launch, steps, tiles

_VALUES = 4096  # that one program rounds


@triton.jit(do_not_specialize=["rows"])
def round_tokens_kernel(
    x: tl.tensor, levels: tl.tensor, token_steps: tl.tensor, rows: int,
    WIDTH: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_C)
    values = load_tile(x, row, column, rows, WIDTH).to(tl.float32)
    # The Hadamard matrix of 16 is a reflection along each side of a 4 x 4 square.
    squares = tl.reshape(values, (BLOCK_R * BLOCK_C // 16, 4, 4))
    squares = 0.5 * tl.sum(squares, axis=2)[:, :, None] - squares
    values = tl.reshape(0.5 * tl.sum(squares, axis=1)[:, None, :] - squares, (BLOCK_R, BLOCK_C))
    # A maximum would drop NaN, which has to reach the result.
    step = tl.maximum(tl.max(tl.abs(values), axis=1), 1e-20) / 127 + 0 * tl.sum(values, axis=1)
    store_tile(levels, row, column, tl.floor(values * (1 / step)[:, None] + 0.5), rows, WIDTH)
    tl.store(token_steps + row, step, mask=row < rows)


def round_tokens(x: Tensor, levels: Tensor, token_steps: Tensor) -> None:
    rows, width = x.shape
    together = max(1, _VALUES // cover(width))
    launch(
        round_tokens_kernel, (steps(rows, together),), x, levels, token_steps, rows,
        WIDTH=width, BLOCK_R=together, BLOCK_C=cover(width), num_warps=4,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def int8_product_kernel(
    levels: tl.tensor,
    token_steps: tl.tensor,
    weight: tl.tensor,
    weight_steps: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_O: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (OUTPUTS + BLOCK_O - 1) // BLOCK_O
    top = (tl.program_id(0) // ACROSS * BLOCK_R).to(tl.int64)
    row, unit = tl.arange(0, BLOCK_R), tl.program_id(0) % ACROSS * BLOCK_O + tl.arange(0, BLOCK_O)
    live, real = top + row < rows, unit < OUTPUTS
    levels += top * WIDTH
    total = tl.zeros((BLOCK_R, BLOCK_O), tl.int32)
    for start in range(0, WIDTH, BLOCK_C):
        column = start + tl.arange(0, BLOCK_C)[None, :]
        left = tl.load(levels + row[:, None] * WIDTH + column, mask=live[:, None] & (column < WIDTH), other=0)
        right = tl.load(weight + unit[:, None] * WIDTH + column, mask=real[:, None] & (column < WIDTH), other=0)
        total = tl.dot(left, tl.trans(right), total, out_dtype=tl.int32)
    result = total.to(tl.float32) * tl.load(token_steps + top + row, mask=live, other=0.0)[:, None]
    result *= tl.load(weight_steps + unit, mask=real, other=0.0)[None, :]
    if bias is not None:
        result += tl.load(bias + unit, mask=real, other=0.0).to(tl.float32)[None, :]
    if GELU:
        result, _ = gelu_and_slope(result)
    out += top * OUTPUTS
    tl.store(
        out + row[:, None] * OUTPUTS + unit[None, :],
        result.to(out.dtype.element_ty),
        mask=live[:, None] & real[None, :],
    )


def int8_product(
    levels: Tensor, token_steps: Tensor, weight: Tensor, weight_steps: Tensor, bias: Tensor | None, out: Tensor,
    gelu: bool, tiling: int = 0,
) -> None:  # fmt: skip
    tile, (rows, outputs), width = tiles("int8_product", out.dtype, tiling), out.shape, levels.shape[1]
    across, inner = block(outputs, tile.across), max(32, block(width, tile.inner))
    launch(
        int8_product_kernel, (steps(rows, tile.outer) * steps(outputs, across),),
        levels, token_steps, weight, weight_steps, bias, out, rows,
        OUTPUTS=outputs, WIDTH=width, GELU=gelu, BLOCK_R=tile.outer, BLOCK_O=across, BLOCK_C=inner,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
