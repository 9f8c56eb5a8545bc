"""The multi-granularity head, APMG Eq. 6-9."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def stripe_sequences(tokens: Tensor, stripes: int) -> Tensor:
    """Give each horizontal stripe the class token: (n, 1+N, C) -> (n * stripes, 1 + N/stripes, C)."""
    if stripes == 1:
        return tokens
    class_token, body = tokens.split([1, tokens.shape[1] - 1], dim=1)
    class_tokens = class_token[:, None].expand(-1, stripes, -1, -1)
    return torch.cat([class_tokens, body.unflatten(1, (stripes, -1))], dim=2).flatten(0, 1)


def multi_granularity(tokens: Tensor, branches: Iterable[nn.Module], stripes: Sequence[int]) -> Tensor:
    """Run each stripe through its branch and keep the class token: (n, 1+N, C) -> (n, sum(stripes), C)."""
    class_tokens = [
        branch(stripe_sequences(tokens, count))[:, 0].unflatten(0, (tokens.shape[0], count))
        for branch, count in zip(branches, stripes, strict=True)
    ]
    return torch.cat(class_tokens, dim=1)


def grouped_attention(tokens: Tensor, queries: Tensor, stripes: Sequence[int], eps: float) -> Tensor:
    """Attend with given queries over each stripe's normalised tokens: -> (n, sum(stripes), heads, C)."""
    normalised = F.layer_norm(tokens, tokens.shape[-1:], eps=eps).to(queries.dtype)
    pooled = []
    for query, count in zip(queries.unbind(1), stripes, strict=True):
        keys = stripe_sequences(normalised, count).unflatten(0, (tokens.shape[0], count))
        query = query[:, None].expand(-1, count, -1, -1)
        pooled.append(F.scaled_dot_product_attention(query, keys, keys, scale=1.0))
    return torch.cat(pooled, dim=1)
