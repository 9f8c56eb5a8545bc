"""Correlation-adaptive partitioning, APMG section 3.2."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F


def window_patches(video: Tensor, weight: Tensor, bias: Tensor, window: int) -> Tensor:
    """Embed a x a patches and group them by window: (B, T, 3, H, W) -> (B, T, windows, s, C)."""
    frames = video.flatten(0, 1).contiguous(memory_format=torch.channels_last)
    grid = F.conv2d(frames, weight, bias, stride=weight.shape[-1]).permute(0, 2, 3, 1)
    cells = grid.unflatten(2, (-1, window)).unflatten(1, (-1, window)).transpose(2, 3)
    return cells.flatten(3, 4).flatten(1, 2).unflatten(0, video.shape[:2])


def correlation_scores(patches: Tensor, score_x: Tensor, score_y: Tensor, compare_to: str) -> Tensor:
    """Eq. 5: (B, T, windows, s, C) -> (B, T, windows, s)."""
    compared = patches.mean(1, keepdim=True) if compare_to == "mean" else patches
    x = F.relu(F.linear(patches, score_x))
    y = F.relu(F.linear(compared, score_y))
    return torch.einsum("btwmd,bwd->btwm", x, y.sum((1, 3)))


def soft_permutation(scores: Tensor, order: Tensor, temperature: float) -> Tensor:
    """The softsort relaxation of `order`: (..., s) -> (..., slot, patch)."""
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    slots = torch.arange(scores.shape[-1], device=scores.device)
    # The sign comes from ranks, because the gradient of abs() flips at near-ties.
    sign = (order.argsort(-1)[..., None, :] - slots[:, None]).sign()
    tau = temperature * scores.detach().std(-1) + 1e-6
    gaps = scores.gather(-1, order)[..., :, None] - scores[..., None, :]
    return (-gaps * sign / tau[..., None, None]).softmax(-1)


def cap_partition(
    patches: Tensor,
    score_x: Tensor,
    score_y: Tensor,
    *,
    compare_to: str = "mean",
    score_grad: str = "softsort",
    temperature: float = 0.25,
    order: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort each window's patches by score; returns sorted patches, order and scores.

    A given `order` replaces the sort, which is discontinuous, so that outputs can be compared.
    """
    learn_scores = score_grad == "softsort" and torch.is_grad_enabled()
    with torch.set_grad_enabled(learn_scores):
        scores = correlation_scores(patches.detach(), score_x, score_y, compare_to)
    if order is None:
        order = scores.argsort(dim=-1, descending=True, stable=True)
    ranked = patches.gather(3, order[..., None].expand_as(patches))
    if learn_scores:
        soft = soft_permutation(scores, order, temperature)
        ranked = ranked + (soft - soft.detach()).to(patches.dtype) @ patches.detach()
    return ranked, order, scores.detach()


def merge(patches: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Slide a 1 x s/p window over the patches: (B, T, windows, s, C) -> (B, T, N, C)."""
    groups = patches.unflatten(3, (-1, weight.shape[1])).flatten(4).flatten(2, 3)
    return F.linear(groups, weight.flatten(1), bias)


def cap_embed(
    video: Tensor,
    patch_weight: Tensor,
    patch_bias: Tensor,
    score_x: Tensor,
    score_y: Tensor,
    merge_weight: Tensor,
    merge_bias: Tensor,
    *,
    window: int = 4,
    raster_weight: Tensor | None = None,
    compare_to: str = "mean",
    score_grad: str = "softsort",
    temperature: float = 0.25,
    order: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Eq. 4-5: (B, T, 3, H, W) -> tokens (B, T, N, C), order and scores."""
    patches = window_patches(video, patch_weight, patch_bias, window)
    ranked, order, scores = cap_partition(
        patches, score_x, score_y, compare_to=compare_to, score_grad=score_grad, temperature=temperature, order=order
    )
    tokens = merge(ranked, merge_weight, merge_bias)
    if raster_weight is not None:
        tokens = tokens + merge(patches, raster_weight, None)
    return tokens, order, scores
