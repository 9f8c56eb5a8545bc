"""MG grouped attention: a few absorbed queries pool the normalised tokens of each stripe."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from apmg_fast.ops.arguments import accumulator, compute_dtype, dense, require_shape
from apmg_fast.ops.backends import choose, kernels
from apmg_fast.reference import granularity as reference


def _outputs(
    tokens: Tensor, queries: Tensor, stripes: list[int], eps: float, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    frames, length, width = tokens.shape
    granularities, heads = queries.shape[1:3]
    # Rows over tokens are padded for aligned loads, with room for one column that holds row sums.
    padded = (length + 16) // 16 * 16
    out = queries.new_empty(frames, sum(stripes), heads, width)
    moments = tokens.new_empty(frames, 2, padded, dtype=torch.float32)
    scores = tokens.new_empty(frames, granularities * heads, padded, dtype=torch.float32)
    return out, moments, scores, queries.new_empty(frames, sum(stripes) * heads, padded)


@torch.library.custom_op("apmg_fast::grouped_attention", mutates_args=())
def attention_op(
    tokens: Tensor, queries: Tensor, stripes: list[int], eps: float, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out, moments, scores, weights = _outputs(tokens, queries, stripes, eps, backend)
    if out.numel():
        kernel, tokens = kernels(backend), dense(tokens)
        kernel.token_dots(tokens, dense(queries).flatten(1, 2), moments, scores, eps, True)
        kernel.stripe_softmax(scores, weights, tokens.shape[1], *stripes)
        kernel.token_sums(tokens, moments, weights, out.flatten(1, 2))
    return out, moments, scores, weights


def _gradients(tokens: Tensor, queries: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return tokens.new_empty(tokens.shape), queries.new_empty(queries.shape)


@torch.library.custom_op("apmg_fast::grouped_attention_backward", mutates_args=())
def attention_backward_op(
    tokens: Tensor,
    queries: Tensor,
    moments: Tensor,
    scores: Tensor,
    weights: Tensor,
    grad_out: Tensor,
    stripes: list[int],
    backend: str,
) -> tuple[Tensor, Tensor]:
    grad_tokens, grad_queries = _gradients(tokens, queries)
    if grad_out.numel():
        kernel = kernels(backend)
        tokens, moments, scores, weights = map(dense, (tokens, moments, scores, weights))
        queries, grad_out = dense(queries).flatten(1, 2), dense(grad_out).flatten(1, 2)
        grad_weights, grad_scores = scores.new_empty(weights.shape), weights.new_empty(scores.shape)
        kernel.token_dots(tokens, grad_out, moments, grad_weights, 0.0, False)
        kernel.stripe_softmax_gradient(scores, grad_weights, grad_scores, tokens.shape[1], *stripes)
        kernel.token_sums(tokens, moments, grad_scores, grad_queries.flatten(1, 2))
        kernel.token_gradient(
            tokens, moments, weights, grad_weights, grad_out, grad_scores, scores, queries, grad_tokens
        )
    return grad_tokens, grad_queries


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tokens, queries, ctx.stripes, _, ctx.backend = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(tokens, queries, *output[1:])


def _backward(ctx: Any, grad_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return *attention_backward_op(*ctx.saved_tensors, grad_out, ctx.stripes, ctx.backend), None, None, None


attention_op.register_fake(_outputs)
attention_op.register_autograd(_backward, setup_context=_save)
attention_backward_op.register_fake(_gradients)


def stripe_weights(scores: Tensor, stripes: Sequence[int]) -> Tensor:
    """A softmax over the class token and each stripe: (n, G, heads, 1+N) -> (n, sum(stripes), heads, 1+N)."""
    token = torch.arange(scores.shape[-1], device=scores.device)
    per_stripe = []
    for row, count in zip(scores.unbind(1), stripes, strict=True):
        stripe = (token - 1) // ((scores.shape[-1] - 1) // count)
        inside = (token == 0) | (stripe == torch.arange(count, device=scores.device)[:, None])
        per_stripe.append(torch.where(inside[:, None], row[:, None], -torch.inf))
    return torch.cat(per_stripe, dim=1).softmax(-1, dtype=accumulator(scores.dtype))


def _attend(tokens: Tensor, queries: Tensor, stripes: Sequence[int], eps: float) -> Tensor:
    normalised = F.layer_norm(tokens, tokens.shape[-1:], eps=eps).to(queries.dtype)
    scores = (queries.flatten(1, 2) @ normalised.mT).unflatten(1, queries.shape[1:3])
    weights = stripe_weights(scores, stripes).to(queries.dtype)
    return (weights.flatten(1, 2) @ normalised).unflatten(1, weights.shape[1:3])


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
    backend = choose(backend, "grouped_attention", tokens.device, dtype, length, width, len(stripes))
    # Under autocast a transformer's tokens are fp32; they are normalised first and rounded afterwards.
    tokens, queries = tokens if tokens.dtype == dtype else tokens.float(), queries.to(dtype)
    if backend == "reference":
        return reference.grouped_attention(tokens, queries, stripes, eps)
    if backend == "torch":
        return _attend(tokens, queries, stripes, eps)
    return attention_op(tokens, queries, list(stripes), eps, backend)[0]
