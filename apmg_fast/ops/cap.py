"""CAP without its patch map: the linear stem is folded into the scores and the merge."""

from __future__ import annotations

from typing import Literal, NamedTuple, overload

import torch
from torch import Tensor

from apmg_fast.ops import folding
from apmg_fast.ops.arguments import accumulator, compute_dtype, require_choice, require_shape, without_autocast
from apmg_fast.ops.folding import Affine
from apmg_fast.ops.partition import partition
from apmg_fast.ops.pixels import Statistics, normalisation_of, normalise
from apmg_fast.ops.windows import Windows
from apmg_fast.reference import cap as reference


class Scoring(NamedTuple):
    """How patches are scored; `cap_embed` describes the fields."""

    compare_to: str
    score_grad: str
    temperature: float


def _sort(
    frames: Tensor, windows: Windows, scores: Affine, dtype: torch.dtype, scoring: Scoring, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    weights, biases = scores.weight.to(accumulator(dtype)), scores.bias.to(accumulator(dtype))
    if scoring.score_grad == "none":
        weights, biases = weights.detach(), biases.detach()
    mean = scoring.compare_to == "mean"
    return partition(frames, weights, biases, dtype, windows, mean, scoring.temperature, backend)


def embed_folded(
    video: Tensor, scores: Affine, merge: Affine, dtype: torch.dtype, window: int, scoring: Scoring, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """`cap_embed` on weights that are already folded; returns tokens, order and scores. Autocast must be off."""
    _, paths, slots, values = merge.weight.shape
    frames, windows = folding.raw_frames(video, round((values // video.shape[2]) ** 0.5), window, slots, paths)
    rows, order, scored = _sort(frames, windows, scores, dtype, scoring, backend)
    return folding.merge(rows, merge), order, scored


def require_video(video: Tensor, channels: int, patch: int, window: int) -> None:
    require_shape("video", video, "B", "T", channels, "H", "W", pixels=True)
    side = patch * window
    if 0 in video.shape[1:] or video.shape[3] % side or video.shape[4] % side:
        raise ValueError(
            f"video needs at least one frame, with height and width multiples of {side} "
            f"(patch {patch} x window {window}); got {tuple(video.shape)}"
        )


def _require_scoring(score_x: Tensor, score_y: Tensor, width: int, scoring: Scoring) -> None:
    require_shape("score_x", score_x, "C/e", width)
    require_shape("score_y", score_y, score_x.shape[0], width)
    require_choice("compare_to", scoring.compare_to, ("mean", "all"))
    require_choice("score_grad", scoring.score_grad, ("softsort", "none"))
    if not scoring.temperature > 0:
        raise ValueError(f"temperature must be positive, got {scoring.temperature}")


@overload
def cap_embed(
    video: Tensor, patch_weight: Tensor, patch_bias: Tensor, score_x: Tensor, score_y: Tensor,
    merge_weight: Tensor, merge_bias: Tensor, *, window: int = ..., raster_weight: Tensor | None = ...,
    compare_to: str = ..., score_grad: str = ..., temperature: float = ..., normalisation: Statistics | None = ...,
    return_partition: Literal[False] = ..., backend: str = ...,
) -> Tensor: ...  # fmt: skip


@overload
def cap_embed(
    video: Tensor, patch_weight: Tensor, patch_bias: Tensor, score_x: Tensor, score_y: Tensor,
    merge_weight: Tensor, merge_bias: Tensor, *, window: int = ..., raster_weight: Tensor | None = ...,
    compare_to: str = ..., score_grad: str = ..., temperature: float = ..., normalisation: Statistics | None = ...,
    return_partition: Literal[True], backend: str = ...,
) -> tuple[Tensor, Tensor, Tensor]: ...  # fmt: skip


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
    normalisation: Statistics | None = None,
    return_partition: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Correlation-adaptive partitioning (Eq. 4-5): (B, T, 3, H, W) -> (B, T, N, C).

    Tokens are ordered by window row, window column, then part.

    Args:
        patch_weight, patch_bias: the a x a stem, (C, 3, a, a) and (C,).
        score_x, score_y: Wx and Wy, (C/e, C) each.
        merge_weight, merge_bias: (C, s/p, C) as out, slot, in; and (C,).
        window: b, the side of a window in patches; s = b * b.
        raster_weight: like `merge_weight`, applied to the unsorted patches and added.
        compare_to: score against the clip's "mean" frame, or "all" of its frames.
        score_grad: "softsort" gives Wx and Wy a straight-through gradient; "none" gives them none.
        temperature: softsort's, in standard deviations of a window's scores. It shapes only that gradient.
        normalisation: each channel's (mean, std), for a uint8 `video`. It is folded into the stem. Such a video is
            read in place if its channels are last in memory, as `frames.movedim(-1, 2)` leaves them.
        return_partition: also return order and scores, (B, T, windows, s), as `cap_partition` does.
    """
    require_shape("patch_weight", patch_weight, "C", "channels", "a", "a")
    width, channels, patch, _ = patch_weight.shape
    require_shape("patch_weight", patch_weight, width, channels, patch, patch)
    if window < 2:
        raise ValueError(f"window must be at least 2, got {window}")
    require_video(video, channels, patch, window)
    require_shape("patch_bias", patch_bias, width)
    scoring = Scoring(compare_to, score_grad, temperature)
    _require_scoring(score_x, score_y, width, scoring)
    require_shape("merge_weight", merge_weight, "C", "s/p", width)
    slots = merge_weight.shape[1]
    if slots == 0 or window * window % slots:
        raise ValueError(f"merge_weight has {slots} slots; that must divide the {window * window} patches of a window")
    require_shape("merge_bias", merge_bias, merge_weight.shape[0])
    if raster_weight is not None:
        require_shape("raster_weight", raster_weight, *merge_weight.shape)
    dtype = compute_dtype(
        video=video, patch_weight=patch_weight, patch_bias=patch_bias, score_x=score_x, score_y=score_y,
        merge_weight=merge_weight, merge_bias=merge_bias, raster_weight=raster_weight,
    )  # fmt: skip

    if backend == "reference":
        tokens, order, scores = reference.cap_embed(
            normalise(video, normalisation, patch_weight.dtype),
            patch_weight, patch_bias, score_x, score_y, merge_weight, merge_bias,
            window=window, raster_weight=raster_weight, compare_to=compare_to, score_grad=score_grad,
            temperature=temperature,
        )  # fmt: skip
    else:
        paths = [merge_weight] if raster_weight is None else [merge_weight, raster_weight]
        with without_autocast(video):
            stem = folding.fold_stem(patch_weight, patch_bias, normalisation_of(video, normalisation))
            folded = folding.fold_scoring(stem, score_x, score_y), folding.fold_merge(stem, paths, merge_bias, dtype)
            tokens, order, scores = embed_folded(video, *folded, dtype, window, scoring, backend)
    return (tokens, order, scores.to(accumulator(dtype))) if return_partition else tokens


def cap_partition(
    patches: Tensor,
    score_x: Tensor,
    score_y: Tensor,
    *,
    compare_to: str = "mean",
    score_grad: str = "softsort",
    temperature: float = 0.25,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Score (Eq. 5) and sort patches that are already embedded, (B, T, windows, s, K).

    Returns the patches sorted by descending score, in their own dtype; `order`, the
    index of the patch in each slot; and `scores`, unsorted and without gradient. Ties keep their
    order and NaN sorts first.
    """
    require_shape("patches", patches, "B", "T", "windows", "s", "K")
    size, values = patches.shape[3:]
    if 0 in patches.shape[1:] or size < 2:
        raise ValueError(
            f"patches needs T, windows and K of at least 1 and s of at least 2; got {tuple(patches.shape)}"
        )
    scoring = Scoring(compare_to, score_grad, temperature)
    _require_scoring(score_x, score_y, values, scoring)
    compute_dtype(patches=patches, score_x=score_x, score_y=score_y)
    dtype = patches.dtype  # sorting does not round, even under autocast
    if backend == "reference":
        ranked, order, scores = reference.cap_partition(
            patches, score_x, score_y, compare_to=compare_to, score_grad=score_grad, temperature=temperature
        )
        return ranked, order, scores.to(accumulator(dtype))

    # To the kernels this is a one-channel image, K wide, whose rows are the patches.
    frames = patches.flatten(2, 3)[:, :, None]
    windows = Windows(patch_height=1, patch_width=values, height=size, width=1, slots=size)
    weights = Affine(torch.stack([score_x, score_y]), score_x.new_zeros(2, score_x.shape[0]))
    with without_autocast(patches):
        rows, order, scores = _sort(frames, windows, weights, dtype, scoring, backend)
    return rows.view(patches.shape), order, scores
