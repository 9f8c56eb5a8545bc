"""The class tokens of timm Blocks, computed around `ops.grouped_attention` from the blocks' weights."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from apmg_fast import ops
from apmg_fast.nn.plain import drop_probability, is_standard
from apmg_fast.ops.arguments import compute_dtype, without_autocast
from apmg_fast.ops.constants import constant
from apmg_fast.ops.stacking import stacked


class _TakeClassToken(torch.autograd.Function):
    """Tokens, and a copy of the first. Autograd would pad the copy's gradient to full size and add
    the two, which is a sixth of the head's time on a CPU."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return tokens.view_as(tokens), tokens[:, 0].clone()

    @staticmethod
    def backward(ctx: Any, grad_tokens: Tensor, grad_class_token: Tensor) -> Tensor:
        grad_tokens[:, 0].add_(grad_class_token)  # safe: `grouped_attention` has just made it, for this alone
        return grad_tokens


def _or_zeros(bias: Tensor | None, weight: Tensor) -> Tensor:
    return weight.new_zeros(weight.shape[0]) if bias is None else bias


def _attention_weights(block: Any) -> list[Tensor]:
    qkv, norm = block.attn.qkv, block.norm1
    return [qkv.weight, _or_zeros(qkv.bias, qkv.weight), norm.weight, _or_zeros(norm.bias, norm.weight)]


class _Attention:
    """The qkv projections of G blocks, with the first norms' scales and shifts folded in.

    Activations have a column for each sample, so that the weights' gradients come out in the weights' layout.
    """

    def __init__(self, blocks: Sequence[Any], dtype: torch.dtype) -> None:
        self.heads, self.scale = blocks[0].attn.num_heads, blocks[0].attn.scale
        groups = list(zip(*[_attention_weights(block) for block in blocks], strict=True))
        weight, bias, gain, shift = stacked(groups, dtype, cuts=(3, 3))
        # The key bias is the same for every token, so it cancels in the softmax.
        bias = torch.baddbmm(bias[..., None], weight, shift.repeat(3, 1)[..., None])
        self.query_bias, _, self.value_bias = bias.unflatten(0, (3, -1)).unbind()
        # Scaling all three matrices saves a GPU launches. A CPU is quicker to scale the queries, which are smaller.
        weight, self.gain = weight.unflatten(0, (3, -1)), gain if weight.is_cpu else None
        self.query, self.key, value = (weight if weight.is_cpu else weight * gain[:, None]).unbind()
        self.value = value * gain[:, None] if weight.is_cpu else value

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.heads, -1)).flatten(0, 1)

    def absorbed_queries(self, normalised: Tensor) -> Tensor:
        """(n, C) -> (n, G, heads, C): each head's query, taken back through the keys."""
        x = normalised if self.gain is None else normalised * self.gain
        x = x.to(self.query.dtype).T.expand(self.query.shape[0], -1, -1)
        query = torch.baddbmm(self.query_bias, self.query, x) * self.scale
        absorbed = (self._by_head(query).mT @ self._by_head(self.key)).unflatten(0, (-1, self.heads))
        return (absorbed if self.gain is None else absorbed * self.gain).permute(2, 0, 1, 3)

    def values(self, pooled: Tensor) -> Tensor:
        """(G, heads, samples, C) -> (G, C, samples)."""
        heads = pooled.flatten(0, 1) @ self._by_head(self.value).mT
        return heads.mT.reshape(*self.value.shape[:2], pooled.shape[2]) + self.value_bias


def _finish(block: Any, class_token: Tensor, attended: Tensor, count: int) -> Tensor:
    """One block's projection and MLP: (n, C) and (n * count, C) -> (n, count, C)."""
    # Stripes are separate samples of one token, so that drop path treats them as the reference does.
    attended = getattr(block.attn, "norm", nn.Identity())(attended.contiguous()[:, None])
    x = class_token[:, None].expand(-1, count, -1).flatten(0, 1)[:, None]
    x = x + block.drop_path1(block.ls1(block.attn.proj_drop(block.attn.proj(attended))))
    x = x + block.drop_path2(block.ls2(block.mlp(block.norm2(x))))
    return x.view(class_token.shape[0], count, x.shape[-1])


def _layout(block: Any) -> tuple[Any, ...]:
    attention, mlp = block.attn, block.mlp
    activation = type(mlp.act), getattr(mlp.act, "approximate", None)
    drops = [(drop_probability(d), getattr(d, "scale_by_keep", True)) for d in (block.drop_path1, block.drop_path2)]
    return attention.num_heads, attention.scale, attention.qkv.out_features, mlp.fc1.out_features, activation, drops


def _can_stack(blocks: Sequence[Any]) -> bool:
    return all(
        is_standard(block)
        and type(block.ls1) is type(block.ls2) is nn.Identity
        and (block.norm2.eps, _layout(block)) == (blocks[0].norm2.eps, _layout(blocks[0]))
        for block in blocks
    )


@constant
def _padded_stripes(stripes: tuple[int, ...], device: torch.device) -> Tensor:
    """For each of G x max(stripes) slots, its stripe. A branch with fewer repeats its last one."""
    ends = itertools.accumulate(stripes)
    slots = [
        min(end - count + i, end - 1) for end, count in zip(ends, stripes, strict=True) for i in range(max(stripes))
    ]
    return torch.tensor(slots, device=device)


@constant
def _stripe_slots(stripes: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor([g * max(stripes) + i for g, count in enumerate(stripes) for i in range(count)], device=device)


def _drop_factors(blocks: Sequence[Any], stripes: tuple[int, ...], x: Tensor) -> list[Tensor | None]:
    """(G, max(stripes), n, 1) for the attention and for the MLP, drawn in the order that the blocks would draw them."""
    drops = blocks[0].drop_path1, blocks[0].drop_path2
    keeps = [1 - drop_probability(drop) for drop in drops]
    if min(keeps) == 1:
        return [None, None]
    draws = [
        [
            x.new_empty(x.shape[0], count).bernoulli_(keep) if keep < 1 else x.new_ones(x.shape[0], count)
            for keep in keeps
        ]
        for count in stripes
    ]
    factors = torch.cat([draw[side] for side in range(2) for draw in draws], dim=1).unflatten(1, (2, -1))
    factors = factors.permute(1, 2, 0).index_select(1, _padded_stripes(stripes, x.device))
    return [
        (factor / keep if keep and getattr(drop, "scale_by_keep", True) else factor).view(
            len(stripes), -1, x.shape[0], 1
        )
        for factor, keep, drop in zip(factors, keeps, drops, strict=True)
    ]


def _finish_together(blocks: Sequence[Any], stripes: tuple[int, ...], class_token: Tensor, attended: Tensor) -> Tensor:
    """`_finish` for standard blocks at once: (n, C) and (G, C, max(stripes) * n) -> (n, sum(stripes), C)."""
    groups, most, (frames, width) = len(blocks), max(stripes), class_token.shape
    layers = [[block.attn.proj, block.mlp.fc1, block.mlp.fc2] for block in blocks]
    weights = [[weight for layer in own for weight in (layer.weight, layer.bias)] for own in layers]
    out, out_bias, up, up_bias, down, down_bias = stacked(list(zip(*weights, strict=True)), attended.dtype)
    gain, shift = (torch.cat([getattr(block.norm2, name) for block in blocks]) for name in ("weight", "bias"))

    def add(x: Tensor, branch: Tensor, factor: Tensor | None) -> Tensor:
        branch = branch.mT.unflatten(1, (most, frames))
        return x + branch if factor is None else torch.addcmul(x, branch, factor)

    first, second = _drop_factors(blocks, stripes, class_token)
    x = add(class_token, torch.baddbmm(out_bias[..., None], out, attended), first)
    # A group norm is G layer norms with their own weights, in one call.
    normalised = F.group_norm(
        x.permute(1, 2, 0, 3).flatten(2).flatten(0, 1).to(gain.dtype), groups, gain, shift, blocks[0].norm2.eps
    )
    normalised = normalised.to(attended.dtype).unflatten(1, (groups, width)).permute(1, 2, 0)
    hidden = blocks[0].mlp.act(torch.baddbmm(up_bias[..., None], up, normalised))
    x = add(x, torch.baddbmm(down_bias[..., None], down, hidden), second)
    return x.flatten(0, 1).transpose(0, 1).index_select(1, _stripe_slots(stripes, x.device))


def absorbed_queries(block: Any, tokens: Tensor) -> Tensor:
    """One block's queries for `ops.grouped_attention`, (n, heads, C)."""
    dtype = compute_dtype(tokens=tokens, weights=block.attn.qkv.weight)
    normalised = F.layer_norm(tokens[:, 0], tokens.shape[-1:], eps=block.norm1.eps)
    return _Attention([block], dtype).absorbed_queries(normalised)[:, 0]


def class_tokens(tokens: Tensor, blocks: Sequence[Any], stripes: tuple[int, ...], backend: str) -> Tensor:
    """(n, 1+N, C) -> (n, sum(stripes), C). The blocks pass `block_refusal`, and agree in heads and first eps."""
    dtype, eps = compute_dtype(tokens=tokens, weights=blocks[0].attn.qkv.weight), blocks[0].norm1.eps
    # A compiler fuses the padding away by itself.
    tokens, class_token = (tokens, tokens[:, 0]) if torch.compiler.is_compiling() else _TakeClassToken.apply(tokens)
    normalised = F.layer_norm(class_token, tokens.shape[-1:], eps=eps)

    # A GPU waits for launches, so it takes all branches at once, padded to equal size. A CPU would pay for the padding.
    if tokens.is_cuda and tokens.shape[0] and _can_stack(blocks):
        with without_autocast(tokens):
            attention = _Attention(blocks, dtype)
            queries = attention.absorbed_queries(normalised)
        pooled = ops.grouped_attention(tokens, queries, stripes=stripes, eps=eps, backend=backend)
        with without_autocast(tokens):
            pooled = pooled.index_select(1, _padded_stripes(stripes, tokens.device))
            pooled = pooled.unflatten(1, (len(blocks), -1)).permute(1, 3, 2, 0, 4).flatten(2, 3)
            return _finish_together(blocks, stripes, class_token, attention.values(pooled))

    attentions = [_Attention([block], dtype) for block in blocks]
    queries = torch.stack([attention.absorbed_queries(normalised)[:, 0] for attention in attentions], dim=1)
    groups = ops.grouped_attention(tokens, queries, stripes=stripes, eps=eps, backend=backend).split(list(stripes), 1)
    finished = [
        _finish(block, class_token, attention.values(pooled.flatten(0, 1).transpose(0, 1)[None])[0].T, count)
        for block, attention, pooled, count in zip(blocks, attentions, groups, stripes, strict=True)
    ]
    return torch.cat(finished, dim=1)
