"""MG grouped attention: a few absorbed queries pool the normalised tokens of each stripe."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from apmg_fast.ops.arguments import accumulator, compute_dtype, dense, require_shape
from apmg_fast.ops.backends import kernels
from apmg_fast.ops.choice import choose
from apmg_fast.ops.record import Op, normal
from apmg_fast.ops.registration import operator
from apmg_fast.reference import granularity as reference


class AttentionSizes(NamedTuple):
    length: int  # tokens in a frame, with the class token
    width: int
    heads: int
    stripes: tuple[int, ...]


def _outputs(tokens: Tensor, queries: Tensor, stripes: list[int], *_: Any) -> tuple[Tensor, ...]:
    frames, length, width = tokens.shape
    granularities, heads = queries.shape[1:3]
    # Rows over tokens are padded for aligned loads, with room for one column that holds row sums.
    padded = (length + 8) // 8 * 8
    out, normalised = queries.new_empty(frames, sum(stripes), heads, width), queries.new_empty(tokens.shape)
    scales = tokens.new_empty(frames, padded, dtype=torch.float32)
    scores = scales.new_empty(frames, granularities * heads, padded)
    return out, normalised, scales, scores, queries.new_empty(frames, sum(stripes) * heads, padded)


def _gradients(queries: Tensor, normalised: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, token_dtype, _, _ = rest
    return normalised.new_empty(normalised.shape, dtype=token_dtype), queries.new_empty(queries.shape)


@operator("grouped_attention_backward", _gradients)
def _attend_backward(
    queries: Tensor,
    normalised: Tensor,
    scales: Tensor,
    scores: Tensor,
    weights: Tensor,
    grad_out: Tensor,
    token_dtype: torch.dtype,
    stripes: list[int],
    variant: str,
) -> tuple[Tensor, Tensor]:
    grad_tokens, grad_queries = _gradients(queries, normalised, token_dtype, stripes, variant)
    if grad_out.numel():
        kernel, (frames, length, _) = kernels(variant), normalised.shape
        normalised, scales, scores, weights = map(dense, (normalised, scales, scores, weights))
        queries, grad_out = dense(queries).flatten(1, 2), dense(grad_out).flatten(1, 2)
        grad_weights, grad_scores = scores.new_empty(weights.shape), weights.new_empty(scores.shape)
        terms = scores.new_empty(frames, len(stripes), 2, scores.shape[2])
        kernel.token_dots(normalised, grad_out, grad_weights)
        kernel.stripe_softmax_gradient(scores, grad_weights, grad_scores, terms, length, stripes)
        kernel.token_gradient(
            normalised, scales, terms, weights, grad_scores, grad_out, queries, grad_tokens, grad_queries.flatten(1, 2)
        )
    return grad_tokens, grad_queries


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tokens, queries, stripes, _, variant = inputs
    ctx.options = tokens.dtype, stripes, variant
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(queries, *output[1:])


def _backward(ctx: Any, grad_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    queries, normalised, scales, scores, weights = ctx.saved_tensors
    return *_attend_backward(queries, normalised, scales, scores, weights, grad_out, *ctx.options), None, None, None


@operator("grouped_attention", _outputs, _save, _backward)
def _attend(
    tokens: Tensor, queries: Tensor, stripes: list[int], eps: float, variant: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    out, normalised, scales, scores, weights = _outputs(tokens, queries, stripes)
    if out.numel():
        kernel = kernels(variant)
        kernel.score_tokens(dense(tokens), dense(queries).flatten(1, 2), normalised, scales, scores, eps)
        kernel.stripe_softmax(scores, weights, tokens.shape[1], stripes)
        kernel.token_sums(normalised, weights, out.flatten(1, 2))
    return out, normalised, scales, scores, weights


def stripe_weights(scores: Tensor, stripes: Sequence[int]) -> Tensor:
    """A softmax over the class token and each stripe: (n, G, heads, 1+N) -> (n, sum(stripes), heads, 1+N)."""
    token = torch.arange(scores.shape[-1], device=scores.device)
    per_stripe = []
    for row, count in zip(scores.unbind(1), stripes, strict=True):
        stripe = (token - 1) // ((scores.shape[-1] - 1) // count)
        inside = (token == 0) | (stripe == torch.arange(count, device=scores.device)[:, None])
        per_stripe.append(torch.where(inside[:, None], row[:, None], -torch.inf))
    return torch.cat(per_stripe, dim=1).softmax(-1, dtype=accumulator(scores.dtype))


def _run(
    variant: str, sizes: AttentionSizes, dtype: torch.dtype, tokens: Tensor, queries: Tensor, eps: float = 1e-6
) -> tuple[Tensor]:
    if variant != "torch":
        return (_attend(tokens, queries.contiguous(), list(sizes.stripes), eps, variant)[0],)
    normalised = F.layer_norm(tokens, tokens.shape[-1:], eps=eps).to(dtype)
    scores = (queries.flatten(1, 2) @ normalised.mT).unflatten(1, queries.shape[1:3])
    weights = stripe_weights(scores, sizes.stripes).to(dtype)
    return ((weights.flatten(1, 2) @ normalised).unflatten(1, weights.shape[1:3]),)


def _inputs(sizes: AttentionSizes, frames: int, generator: torch.Generator) -> list[Tensor]:
    tokens = normal(generator, frames, sizes.length, sizes.width) + normal(generator, frames, sizes.length, 1)
    queries = normal(generator, frames, len(sizes.stripes), sizes.heads, sizes.width) * sizes.width**-0.5
    return [tokens.requires_grad_(), queries.requires_grad_()]


GROUPED_ATTENTION = Op(
    "grouped_attention", AttentionSizes(257, 768, 12, (1, 2, 4)), lambda dtype: (torch.float32, dtype), _inputs, _run
)


def grouped_attention(
    tokens: Tensor, queries: Tensor, *, stripes: Sequence[int], eps: float, backend: str = "auto"
) -> Tensor:
    """The attention of the class tokens in Eq. 7-9, with the key projection absorbed into the queries.

    Tokens (n, 1+N, C) are layer-normalised with `eps` and no affine. Granularity g cuts the N tokens
    after the class token into `stripes[g]` equal runs. Each of its queries, from (n, granularities,
    heads, C), takes a softmax of its unscaled dot products over the class token and one run, and
    returns the weighted sum of those normalised tokens: (n, sum(stripes), heads, C).
    """
    require_shape("tokens", tokens, "n", "1+N", "C")
    frames, length, width = tokens.shape
    if not stripes or length < 2 or any(count < 1 or (length - 1) % count for count in stripes):
        raise ValueError(
            f"stripes must be counts that each divide the {length - 1} tokens after the class token, "
            f"got {tuple(stripes)}"
        )
    require_shape("queries", queries, frames, len(stripes), "heads", width)
    dtype = compute_dtype(tokens=tokens, queries=queries)
    # Under autocast a transformer's tokens are fp32; they are normalised first and rounded afterwards.
    tokens, queries = tokens if tokens.dtype == dtype else tokens.float(), queries.to(dtype)
    if backend == "reference":
        return reference.grouped_attention(tokens, queries, stripes, eps)
    sizes = AttentionSizes(length, width, queries.shape[2], tuple(stripes))
    return _run(choose(GROUPED_ATTENTION, backend, sizes, dtype, tokens, queries), sizes, dtype, tokens, queries, eps)[
        0
    ]
