"""Stack and cast many weights in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def _pieces(tensors: Sequence[Tensor], count: int, cuts: Sequence[int]) -> list[list[Tensor]]:
    """Views of `tensors`, `count` to a group, as each stack's rows."""
    groups = [[tensor.chunk(cut) for tensor in tensors[i * count :][:count]] for i, cut in enumerate(cuts)]
    return [[piece for row in zip(*group, strict=True) for piece in row] for group in groups]


def _copy(targets: Sequence[Sequence[Tensor]], sources: Sequence[Sequence[Tensor]]) -> None:
    torch._foreach_copy_([row for rows in targets for row in rows], [row for rows in sources for row in rows])


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: int, cuts: Sequence[int], dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.count, ctx.cuts, ctx.kinds = count, cuts, [(tensor.shape, tensor.dtype) for tensor in tensors]
        pieces = _pieces(tensors, count, cuts)
        stacks = [rows[0].new_empty(len(rows), *rows[0].shape, dtype=dtype) for rows in pieces]
        _copy([stack.unbind() for stack in stacks], pieces)
        return tuple(stacks)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        results = [grads[0].new_empty(shape, dtype=dtype) for shape, dtype in ctx.kinds]
        _copy(_pieces(results, ctx.count, ctx.cuts), [grad.contiguous().unbind() for grad in grads])
        return None, None, None, *results


def stacked(groups: Sequence[Sequence[Tensor]], dtype: torch.dtype, cuts: Sequence[int] = ()) -> list[Tensor]:
    """Each of the equally long `groups` as one stack in `dtype`.

    The first groups may be cut: with `cuts[i]` = 3, stack i has every first third, every second and every last.
    """
    cuts = [*cuts, *[1] * (len(groups) - len(cuts))]
    count, tensors = len(groups[0]), [tensor for group in groups for tensor in group]
    if count == 1:
        return [tensor.to(dtype).unflatten(0, (cut, -1)) for tensor, cut in zip(tensors, cuts, strict=True)]
    if torch.compiler.is_compiling():  # which fuses the casts by itself
        return [torch.stack(rows) for rows in _pieces([tensor.to(dtype) for tensor in tensors], count, cuts)]
    return list(_Stack.apply(count, cuts, dtype, *tensors))
