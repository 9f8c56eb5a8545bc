"""The `cuda` backend: the C++ launchers on PyTorch's current stream. docs/kernels.md has their contracts."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

try:
    _cuda = importlib.import_module("apmg_fast._cuda")
except ModuleNotFoundError as error:
    raise ImportError(
        "the CUDA extension was not built; put nvcc on PATH or set CUDA_HOME, and install apmg-fast again"
    ) from error


@functools.cache
def device_refusal(device: torch.device) -> str | None:
    if not torch.cuda.is_available():
        return _cuda.device_refusal(0) or "PyTorch finds no GPU"
    if device.type != "cuda":
        return "it needs tensors on a GPU"
    with torch.cuda.device(device):
        return _cuda.device_refusal(torch.cuda.current_device())


def _partition_refusal(sizes: Any) -> str | None:
    if sizes.patches != _cuda.PATCHES:
        return f"a window must hold 16 patches (window=4), not {sizes.patches}"
    if sizes.values % _cuda.TILE or sizes.values > _cuda.MAX_VALUES or sizes.patch_width % _cuda.PATCH_RUN:
        return f"patches must be 4 x 4 pixels, or embedded with 16, 32, 48 or 64 values; these have {sizes.values}"
    if sizes.hidden % _cuda.TILE:
        return f"score_x must have a multiple of {_cuda.TILE} rows, not {sizes.hidden}"
    return None


def _attention_refusal(sizes: Any) -> str | None:
    if sizes.width % _cuda.WIDTH_MULTIPLE:
        return f"tokens must be a multiple of {_cuda.WIDTH_MULTIPLE} wide, not {sizes.width}"
    if len(sizes.stripes) > _cuda.MAX_GRANULARITIES:
        return f"stripes may list up to {_cuda.MAX_GRANULARITIES} granularities, not {len(sizes.stripes)}"
    return None


def _pooling_refusal(sizes: Any) -> str | None:
    if sizes.width % _cuda.VECTOR or sizes.width > _cuda.MAX_POOL_WIDTH:
        return f"x must be a multiple of {_cuda.VECTOR} wide, up to {_cuda.MAX_POOL_WIDTH}; not {sizes.width}"
    return None


SHAPE_REFUSALS: dict[str, Callable[[Any], str | None]] = {
    "partition": _partition_refusal,
    "grouped_attention": _attention_refusal,
    "temporal_cosine_pool": _pooling_refusal,
}


def _launch(launcher: Callable[..., None], first: Tensor, *others: Tensor | float | Sequence[int]) -> None:
    device = first.get_device()
    # `torch.cuda.current_stream` builds an object, which costs about as much as the launch.
    launcher((device, torch._C._cuda_getCurrentRawStream(device)), first, *others)


def summarise(
    frames: Tensor,
    weight: Tensor,
    bias: Tensor,
    means: Tensor,
    summary: Tensor,
    patch_height: int,
    patch_width: int,
    window_height: int,
    window_width: int,
) -> None:
    sides = patch_height, patch_width, window_height, window_width
    _launch(_cuda.summarise, frames, weight, bias, means, summary, *sides)


def partition(
    frames: Tensor,
    weight: Tensor,
    bias: Tensor,
    summary: Tensor,
    rows: Tensor,
    order: Tensor,
    scores: Tensor,
    patch_height: int,
    patch_width: int,
    window_height: int,
    window_width: int,
) -> None:
    sides = patch_height, patch_width, window_height, window_width
    _launch(_cuda.partition, frames, weight, bias, summary, rows, order, scores, *sides)


def softsort_gradient(
    rows: Tensor, grad_rows: Tensor, order: Tensor, scores: Tensor, grad_scores: Tensor, temperature: float
) -> None:
    _launch(_cuda.softsort_gradient, rows, grad_rows, order, scores, grad_scores, temperature)


def score_gradient(
    rows: Tensor,
    grad_scores: Tensor,
    weight: Tensor,
    bias: Tensor,
    summary: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_summary: Tensor,
) -> None:
    _launch(_cuda.score_gradient, rows, grad_scores, weight, bias, summary, grad_weight, grad_bias, grad_summary)


def score_tokens(
    tokens: Tensor, queries: Tensor, normalised: Tensor, scales: Tensor, scores: Tensor, eps: float
) -> None:
    _launch(_cuda.score_tokens, tokens, queries, normalised, scales, scores, eps)


def stripe_softmax(scores: Tensor, weights: Tensor, length: int, stripes: Sequence[int]) -> None:
    _launch(_cuda.stripe_softmax, scores, weights, length, stripes)


def token_sums(normalised: Tensor, weights: Tensor, sums: Tensor) -> None:
    _launch(_cuda.token_sums, normalised, weights, sums)


def token_dots(normalised: Tensor, vectors: Tensor, dots: Tensor) -> None:
    _launch(_cuda.token_dots, normalised, vectors, dots)


def stripe_softmax_gradient(
    scores: Tensor, grad_weights: Tensor, grad_scores: Tensor, terms: Tensor, length: int, stripes: Sequence[int]
) -> None:
    _launch(_cuda.stripe_softmax_gradient, scores, grad_weights, grad_scores, terms, length, stripes)


def token_gradient(
    normalised: Tensor,
    scales: Tensor,
    terms: Tensor,
    weights: Tensor,
    grad_scores: Tensor,
    grad_out: Tensor,
    queries: Tensor,
    grad_tokens: Tensor,
    grad_queries: Tensor,
) -> None:
    inputs = normalised, scales, terms, weights, grad_scores, grad_out, queries
    _launch(_cuda.token_gradient, *inputs, grad_tokens, grad_queries)


def cosine_pool(x: Tensor, out: Tensor, logits: Tensor, min_norm: float) -> None:
    _launch(_cuda.cosine_pool, x, out, logits, min_norm)


def cosine_pool_gradient(x: Tensor, logits: Tensor, grad_out: Tensor, grad_x: Tensor, min_norm: float) -> None:
    _launch(_cuda.cosine_pool_gradient, x, logits, grad_out, grad_x, min_norm)
