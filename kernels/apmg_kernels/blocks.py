"""Pieces that several kernels share."""

import triton
import triton.language as tl

# A class token leaves one token over after whole tiles. It goes in the narrowest tile that `tl.dot` takes.
TAIL = tl.constexpr(16)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def load_tile(
    base: tl.tensor, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """A tile of a row-major matrix, with zeros past its edges."""
    inside = (row < ROWS)[:, None] & (column < COLUMNS)[None, :]
    return tl.load(base + row[:, None] * COLUMNS + column[None, :], mask=inside, other=0.0)


@triton.jit
def store_tile(
    base: tl.tensor, row: tl.tensor, column: tl.tensor, value: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    inside = (row < ROWS)[:, None] & (column < COLUMNS)[None, :]
    tl.store(base + row[:, None] * COLUMNS + column[None, :], value.to(base.dtype.element_ty), mask=inside)


@triton.jit
def load_rows(starts: tl.tensor, live: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """A tile whose rows start at the given pointers."""
    return tl.load(starts[:, None] + column[None, :], mask=live[:, None] & (column < COLUMNS)[None, :], other=0.0)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b. Left to itself, the compiler would round fp32 operands to TF32."""
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)  # unlike maximum, this keeps NaN


@triton.jit
def slot_offset(slot: tl.tensor, SLOTS: tl.constexpr, PATHS: tl.constexpr, VALUES: tl.constexpr) -> tl.tensor:
    """Where a sorted patch starts within its window's rows, which are (parts, paths, slots, values)."""
    return (slot // SLOTS * (PATHS * SLOTS) + slot % SLOTS) * VALUES
