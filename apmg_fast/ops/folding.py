"""Fold CAP's linear stem, and for uint8 frames their normalisation, into the scores and the merge."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from apmg_fast.ops.arguments import accumulator
from apmg_fast.ops.constants import constant
from apmg_fast.ops.pixels import Normalisation, scale_and_shift
from apmg_fast.ops.stacking import stacked
from apmg_fast.ops.windows import Windows

# The stem's bias is one more column of its matrix. Seven of zeros keep the rows aligned for tensor cores.
_BIAS_COLUMNS = 8


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor


@constant
def _basis(
    channels: int, patch: int, normalisation: Normalisation | None, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """(K + 1, K + 8): from a patch as `raw_frames` lays it out, and a 1, to the stem's input and a 1."""
    values = channels * patch * patch
    basis = torch.eye(values + 1, values + _BIAS_COLUMNS, dtype=dtype, device=device)
    if normalisation is None:
        return basis
    scale, shift = scale_and_shift(normalisation, dtype, device).repeat_interleave(patch * patch, dim=1)[..., None]
    planar = basis[:values].unflatten(0, (patch * patch, channels)).transpose(0, 1).flatten(0, 1)
    return torch.cat([planar * (128 * scale) + basis[values] * (128 * scale + shift), basis[values:]])


def raw_frames(video: Tensor, patch: int, window: int, slots: int, paths: int) -> tuple[Tensor, Windows]:
    """Clips as the folded weights read them. uint8 ones stay interleaved, as decoders leave them: one wide channel."""
    if video.dtype != torch.uint8:
        return video, Windows(patch, patch, window, window, slots, paths)
    return video.movedim(2, -1).flatten(3)[:, :, None], Windows(
        patch, patch * video.shape[2], window, window, slots, paths
    )


def fold_stem(patch_weight: Tensor, patch_bias: Tensor, normalisation: Normalisation | None) -> Tensor:
    """[E | b | 0], (C, K + 8) in at least fp32, so that one product folds weight and bias. Autocast must be off."""
    wide = accumulator(patch_weight.dtype)
    basis = _basis(patch_weight.shape[1], patch_weight.shape[2], normalisation, wide, patch_weight.device)
    return torch.cat([patch_weight.flatten(1), patch_bias[:, None]], dim=1).to(wide) @ basis


def fold_scoring(stem: Tensor, score_x: Tensor, score_y: Tensor) -> Affine:
    """(2, D, K) and (2, D). Scores are taken from stop(x), so their gradient does not reach the stem."""
    folded = torch.stack([score_x, score_y]).to(stem.dtype) @ stem.detach()
    weight, biases = folded.split([stem.shape[1] - _BIAS_COLUMNS, _BIAS_COLUMNS], dim=-1)
    return Affine(weight, biases.sum(-1))


def fold_merge(stem: Tensor, paths: Sequence[Tensor], merge_bias: Tensor, dtype: torch.dtype) -> Affine:
    """Compose the stem with each of `paths`, (C, slots, C), in `dtype`: (C, paths, slots, K) and (C,)."""
    if stem.is_cuda:
        folded = (stacked([paths], dtype)[0] @ stem.to(dtype)).transpose(0, 1)
    else:  # where rounding and stacking the paths takes longer than the product
        folded = torch.stack([path.to(stem.dtype) @ stem for path in paths], dim=1).to(dtype)
    weight, biases = folded.split([stem.shape[1] - _BIAS_COLUMNS, _BIAS_COLUMNS], dim=-1)
    return Affine(weight.contiguous(), (biases.sum((1, 2, 3)) + merge_bias).to(dtype))


def merge(rows: Tensor, folded: Affine) -> Tensor:
    """Rows (B, T, windows, parts, paths, slots, K) -> tokens (B, T, N, C)."""
    weight, bias = folded.weight.to(rows.dtype), folded.bias.to(rows.dtype)
    return F.linear(rows.flatten(4).flatten(2, 3), weight.flatten(1), bias)
