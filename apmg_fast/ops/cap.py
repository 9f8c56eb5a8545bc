"""CAP without its patch map: the linear stem is folded into the scores and the merge."""

from __future__ import annotations

from typing import Literal, NamedTuple, overload

import torch
from torch import Tensor
from torch.nn import functional as F

from apmg_fast.ops.arguments import accumulator, compute_dtype, require_choice, require_shape
from apmg_fast.ops.backends import choose
from apmg_fast.ops.partition import partition
from apmg_fast.ops.windows import Windows
from apmg_fast.reference import cap as reference

# The kernels' backward pass repeats the scoring product for every 64 values of a patch, so for wide
# embedded patches it does several times the arithmetic of the `torch` backend.
_WIDEST_FOR_KERNELS = 192


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor


class Scoring(NamedTuple):
    """How patches are scored; `cap_embed` describes the fields."""

    compare_to: str
    score_grad: str
    temperature: float


class FoldedCAP(NamedTuple):
    """CAP's weights as maps on the K raw values of a patch."""

    score_x: Affine  # (D, K)
    score_y: Affine  # (D, K)
    merge: Affine  # (C, paths, slots, K): the sorted path, then the raster path if there is one


def _stem(patch_weight: Tensor, patch_bias: Tensor) -> Tensor:
    """[E | b], (C, K + 1), so that one product folds both weight and bias."""
    return torch.cat([patch_weight.flatten(1), patch_bias[:, None]], dim=1).to(accumulator(patch_weight.dtype))


def fold_merge(patch_weight: Tensor, patch_bias: Tensor, paths: list[Tensor], merge_bias: Tensor) -> Affine:
    """Compose the stem with each of `paths`, (C, slots, C), in at least fp32."""
    with torch.autocast(patch_weight.device.type, enabled=False):
        stem = _stem(patch_weight, patch_bias)
        folded = torch.stack([path.to(stem.dtype) @ stem for path in paths], dim=1)
        weight, biases = folded.split([stem.shape[1] - 1, 1], dim=-1)
        return Affine(weight, biases.sum((1, 2, 3)) + merge_bias)


def fold(
    patch_weight: Tensor,
    patch_bias: Tensor,
    score_x: Tensor,
    score_y: Tensor,
    merge_weight: Tensor,
    merge_bias: Tensor,
    raster_weight: Tensor | None,
) -> FoldedCAP:
    with torch.autocast(patch_weight.device.type, enabled=False):
        # Scores are taken from stop(x), so their gradient must not reach the stem.
        stem = _stem(patch_weight, patch_bias).detach()
        x, y = score_x.to(stem.dtype) @ stem, score_y.to(stem.dtype) @ stem
    paths = [merge_weight] if raster_weight is None else [merge_weight, raster_weight]
    merge = fold_merge(patch_weight, patch_bias, paths, merge_bias)
    return FoldedCAP(Affine(x[:, :-1], x[:, -1]), Affine(y[:, :-1], y[:, -1]), merge)


def _sorted_rows(
    frames: Tensor,
    dtype: torch.dtype,
    windows: Windows,
    score_x: Affine,
    score_y: Affine,
    scoring: Scoring,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    compare_to, score_grad, temperature = scoring
    wide = accumulator(dtype)
    with torch.set_grad_enabled(score_grad == "softsort" and torch.is_grad_enabled()):
        # Eq. 5 is ReLU(Wx x) . r, where r sums ReLU(Wy y) over the window: one vector per clip and window.
        # The mean frame is a small share of the work and enters every score, so it stays in fp32.
        compared = (
            frames.detach().mean(1, keepdim=True, dtype=wide) if compare_to == "mean" else frames.detach().to(dtype)
        )
        y = F.linear(windows.patches(compared), score_y.weight.to(compared.dtype), score_y.bias.to(compared.dtype))
        summary = F.relu(y).sum((1, 3), dtype=wide)
        # A CPU's half-precision product rounds its result, which reorders patches, and is hardly faster.
        exact = backend == "torch" and frames.device.type == "cpu"
        weight, bias = score_x.weight.to(wide if exact else dtype), score_x.bias.to(wide)
    if score_grad == "none":
        weight, bias = weight.detach(), bias.detach()
    return partition(frames.to(dtype), weight, bias, summary, windows, temperature, backend)


def embed_folded(
    video: Tensor, folded: FoldedCAP, dtype: torch.dtype, window: int, scoring: Scoring, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """`cap_embed` on weights that are already folded; returns tokens, order and scores."""
    _, paths, slots, values = folded.merge.weight.shape
    patch = round((values // video.shape[2]) ** 0.5)
    windows = Windows(patch, patch, window, window, slots, paths)
    hidden = folded.score_x.weight.shape[0]
    backend = choose(backend, "cap", video.device, dtype, window * window, values, hidden, patch)
    with torch.autocast(video.device.type, enabled=False):
        rows, order, scores = _sorted_rows(video, dtype, windows, folded.score_x, folded.score_y, scoring, backend)
        weight = folded.merge.weight.to(dtype).flatten(1)
        return F.linear(rows.flatten(4).flatten(2, 3), weight, folded.merge.bias.to(dtype)), order, scores


def require_video(video: Tensor, channels: int, patch: int, window: int) -> None:
    require_shape("video", video, "B", "T", channels, "H", "W")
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
    compare_to: str = ..., score_grad: str = ..., temperature: float = ...,
    return_partition: Literal[False] = ..., backend: str = ...,
) -> Tensor: ...  # fmt: skip


@overload
def cap_embed(
    video: Tensor, patch_weight: Tensor, patch_bias: Tensor, score_x: Tensor, score_y: Tensor,
    merge_weight: Tensor, merge_bias: Tensor, *, window: int = ..., raster_weight: Tensor | None = ...,
    compare_to: str = ..., score_grad: str = ..., temperature: float = ...,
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

    weights = (patch_weight, patch_bias, score_x, score_y, merge_weight, merge_bias)
    if backend == "reference":
        tokens, order, scores = reference.cap_embed(
            video,
            *weights,
            window=window,
            raster_weight=raster_weight,
            compare_to=compare_to,
            score_grad=score_grad,
            temperature=temperature,
        )
    else:
        folded = fold(*weights, raster_weight)
        tokens, order, scores = embed_folded(video, folded, dtype, window, scoring, backend)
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
    if backend == "auto" and values > _WIDEST_FOR_KERNELS:
        backend = "torch"
    backend = choose(backend, "cap", patches.device, dtype, size, values, score_x.shape[0], values)
    if backend == "reference":
        ranked, order, scores = reference.cap_partition(
            patches, score_x, score_y, compare_to=compare_to, score_grad=score_grad, temperature=temperature
        )
        return ranked, order, scores.to(accumulator(dtype))

    # To the kernels this is a one-channel image, K wide, whose rows are the patches.
    frames, windows = patches.flatten(2, 3)[:, :, None], Windows(1, values, size, 1, size, 1)
    no_bias = score_x.new_zeros(score_x.shape[0])
    with torch.autocast(patches.device.type, enabled=False):
        rows, order, scores = _sorted_rows(
            frames, dtype, windows, Affine(score_x, no_bias), Affine(score_y, no_bias), scoring, backend
        )
    return rows.view(patches.shape), order, scores
