"""The multi-granularity head, computing only what reaches its class tokens."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from apmg_fast import ops
from apmg_fast.ops.attention import stripe_weights
from apmg_fast.reference.granularity import multi_granularity, stripe_sequences


def _refusal(block: Any) -> str | None:
    """Why the class token of `block` cannot be computed exactly from absorbed queries, or None."""
    from timm.layers import Attention
    from timm.models.vision_transformer import Block

    if type(block).forward is not Block.forward:
        return f"it is a {type(block).__name__}, not a pre-norm timm Block"
    attention = block.attn
    if type(attention).forward is not Attention.forward:
        return f"its attention is a {type(attention).__name__}, not timm's Attention"
    if not isinstance(block.norm1, nn.LayerNorm) or block.norm1.weight is None:
        return "its first norm is not a LayerNorm with a learned scale"
    if not (isinstance(attention.q_norm, nn.Identity) and isinstance(attention.k_norm, nn.Identity)):
        return "it normalises queries and keys (qk_norm)"
    if attention.attn_drop.p:
        return "it has attention dropout"
    if getattr(attention, "gate", None) is not None:
        return "its attention is gated"
    if type(attention.qkv) is not nn.Linear:
        return f"its qkv projection is a {type(attention.qkv).__name__}, not a plain Linear"
    return None


class _TakeClassToken(torch.autograd.Function):
    """Tokens, and a copy of the first. Autograd would pad the copy's gradient to full size and add
    the two, which is a sixth of the head's time on a CPU."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return tokens.view_as(tokens), tokens[:, 0].clone()

    @staticmethod
    def backward(ctx: Any, grad_tokens: Tensor, grad_class_token: Tensor) -> Tensor:
        grad_tokens[:, 0] += grad_class_token  # safe: `grouped_attention` has just made it, for this alone
        return grad_tokens


class _ClassTokenLayer:
    """One call's view of a timm Block, cut in two around `ops.grouped_attention`."""

    def __init__(self, block: Any) -> None:
        self.block, attention = block, block.attn
        weight, bias = attention.qkv.weight, attention.qkv.bias
        if torch.is_autocast_enabled(weight.device.type) and weight.dtype != torch.float64:
            weight = weight.to(torch.get_autocast_dtype(weight.device.type))
        # (heads, head width, C) each. One unbind has one gradient; three slices would have three.
        self.query, self.key, self.value = weight.unflatten(0, (3, attention.num_heads, -1)).unbind()
        # The key bias is the same for every token, so it cancels in the softmax.
        biases: Sequence[Tensor | None] = [None] * 3 if bias is None else bias.chunk(3)
        self.query_bias, _, self.value_bias = biases

    def absorbed_queries(self, class_token: Tensor) -> Tensor:
        """(n, C) -> (n, heads, C): each head's query, taken back through the keys and the norm's scale."""
        query = F.linear(self.block.norm1(class_token), self.query.flatten(0, 1), self.query_bias)
        query = query.unflatten(1, self.key.shape[:2]) * self.block.attn.scale
        return (query.transpose(0, 1) @ self.key).transpose(0, 1) * self.block.norm1.weight

    def finish(self, class_token: Tensor, pooled: Tensor) -> Tensor:
        """(n, C) and (n, stripes, heads, C) -> (n, stripes, C): values, projection and MLP."""
        block, norm = self.block, self.block.norm1
        # Scale and shift go into the value projection, which is smaller than `pooled` at usual batch sizes.
        heads = pooled.flatten(0, 1).transpose(0, 1) @ (self.value * norm.weight.to(self.value.dtype)).mT
        attended = heads.transpose(0, 1).flatten(1)
        if norm.bias is not None:
            attended = attended + F.linear(norm.bias, self.value.flatten(0, 1))
        if self.value_bias is not None:
            attended = attended + self.value_bias
        # Stripes are separate samples of one token, so that drop path treats them as the reference does.
        attended = getattr(block.attn, "norm", nn.Identity())(attended[:, None])
        x = class_token[:, None].expand(-1, pooled.shape[1], -1).flatten(0, 1)[:, None]
        x = x + block.drop_path1(block.ls1(block.attn.proj_drop(block.attn.proj(attended))))
        x = x + block.drop_path2(block.ls2(block.mlp(block.norm2(x))))
        return x.view(*pooled.shape[:2], x.shape[-1])


class MultiGranularityHead(nn.Module):
    """Eq. 6-9: tokens (n, 1+N, C) -> class tokens (n, sum(stripes), C), before the final norm.

    Args:
        blocks: one timm Block per granularity, or an `nn.Sequential` of them for a deeper branch,
            whose earlier blocks run in full.
        rows: the number of rows that the N tokens form.
        stripes: the number of horizontal stripes at each granularity.
    """

    def __init__(
        self, blocks: Iterable[nn.Module], rows: int, stripes: Sequence[int] = (1, 2, 4), backend: str = "auto"
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.rows, self.stripes, self.backend = rows, tuple(stripes), backend
        if not self.stripes or len(self.blocks) != len(self.stripes):
            raise ValueError(f"blocks needs one entry for each of stripes={self.stripes}, got {len(self.blocks)}")
        if any(count < 1 or rows % count for count in self.stripes):
            fitting = [count for count in range(1, rows + 1) if rows % count == 0]
            raise ValueError(f"stripes={self.stripes} would cut a row of tokens; {rows} rows allow {fitting}")
        if backend != "reference":
            for index, branch in enumerate(self._branches()):
                if reason := _refusal(branch[-1]):
                    raise ValueError(f"blocks[{index}] needs backend='reference', because {reason}")

    def _branches(self) -> list[list[Any]]:
        return [list(branch) if isinstance(branch, nn.Sequential) else [branch] for branch in self.blocks]

    def _class_tokens(self, tokens: Tensor, blocks: list[Any], stripes: tuple[int, ...]) -> Tensor:
        # A compiler fuses the padding away by itself.
        tokens, class_token = (tokens, tokens[:, 0]) if torch.compiler.is_compiling() else _TakeClassToken.apply(tokens)
        layers = [_ClassTokenLayer(block) for block in blocks]
        queries = torch.stack([layer.absorbed_queries(class_token) for layer in layers], dim=1)
        pooled = ops.grouped_attention(tokens, queries, stripes=stripes, eps=blocks[0].norm1.eps, backend=self.backend)
        groups = zip(layers, pooled.split(list(stripes), dim=1), strict=True)
        return torch.cat([layer.finish(class_token, group) for layer, group in groups], dim=1)

    def attention(self, tokens: Tensor) -> Tensor:
        """Where the class tokens look in each branch's first layer, averaged over heads: (n, sum(stripes), N)."""
        scores = []
        for block, *_ in self._branches():
            normalised = F.layer_norm(tokens, tokens.shape[-1:], eps=block.norm1.eps)
            scores.append(_ClassTokenLayer(block).absorbed_queries(tokens[:, 0]) @ normalised.mT)
        return stripe_weights(torch.stack(scores, dim=1), self.stripes).mean(2)[..., 1:]

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.ndim != 3 or (tokens.shape[1] - 1) % self.rows:
            raise ValueError(
                f"tokens must have shape (n, 1+N, C) with N a multiple of {self.rows} rows, got {tuple(tokens.shape)}"
            )
        if self.backend == "reference":
            return multi_granularity(tokens, self.blocks, self.stripes)
        branches = self._branches()
        if all(len(branch) == 1 and branch[0].norm1.eps == branches[0][0].norm1.eps for branch in branches):
            return self._class_tokens(tokens, [branch[0] for branch in branches], self.stripes)

        # The branches' last layers see different normalised tokens, so they share no work.
        class_tokens = []
        for branch, count in zip(branches, self.stripes, strict=True):
            sequences = stripe_sequences(tokens, count)
            for block in branch[:-1]:
                sequences = block(sequences)
            last = self._class_tokens(sequences, branch[-1:], (1,))
            class_tokens.append(last.view(tokens.shape[0], count, last.shape[-1]))
        return torch.cat(class_tokens, dim=1)
