"""The multi-granularity head, computing only what reaches its class tokens."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from apmg_fast.errors import BackendError
from apmg_fast.nn.class_tokens import absorbed_queries, class_tokens
from apmg_fast.nn.plain import alteration, block_refusal
from apmg_fast.ops.arguments import require_choice
from apmg_fast.ops.attention import stripe_weights
from apmg_fast.ops.backends import BACKENDS
from apmg_fast.reference import granularity as reference


def _layers(branch: Any) -> list[Any]:
    return list(branch) if type(branch) is nn.Sequential else [branch]


def _refusal(branch: Any) -> str | None:
    """Why the last layer of `branch` has to run in full, or None."""
    if type(branch) is nn.Sequential and (reason := alteration(branch)):
        return f"it {reason}"
    return block_refusal(_layers(branch)[-1])


def _sequences(tokens: Tensor, count: int) -> Tensor:
    """Each stripe after the class token: (n, 1+N, C) -> (n * count, 1 + N/count, C)."""
    run = (tokens.shape[1] - 1) // count
    return torch.cat([tokens[:, :1].repeat_interleave(count, 0), tokens[:, 1:].reshape(-1, run, tokens.shape[2])], 1)


def _class_scores(block: Any, tokens: Tensor) -> Tensor:
    """The class token's attention logits, (n, heads, 1+N), up to a shift of each row."""
    if block_refusal(block) is None:
        return absorbed_queries(block, tokens) @ F.layer_norm(tokens, tokens.shape[-1:], eps=block.norm1.eps).mT
    attention = block.attn
    query, key, _ = attention.qkv(block.norm1(tokens)).unflatten(2, (3, attention.num_heads, -1)).unbind(2)
    return (attention.q_norm(query[:, :1]) * attention.k_norm(key)).sum(-1).mT * attention.scale


def _require_whole_rows(rows: int, stripes: tuple[int, ...]) -> None:
    if any(count < 1 or rows % count for count in stripes):
        fitting = [count for count in range(1, rows + 1) if rows % count == 0]
        raise ValueError(f"stripes={stripes} would cut a row of tokens; {rows} rows allow {fitting}")


class StripeMeans(nn.Module):
    """A head with no weights: (n, 1+N, C) -> the mean of each stripe's normalised tokens, (n, sum(stripes), C)."""

    def __init__(self, rows: int, stripes: tuple[int, ...]) -> None:
        super().__init__()
        _require_whole_rows(rows, stripes)
        self.stripes = stripes

    def attention(self, tokens: Tensor) -> Tensor:
        """In place of attention, each token's length, (n, 1, N)."""
        return tokens[:, None, 1:].norm(dim=-1)

    def forward(self, tokens: Tensor) -> Tensor:
        patches = F.layer_norm(tokens[:, 1:].float(), tokens.shape[-1:])
        return torch.cat([patches.unflatten(1, (count, -1)).mean(2) for count in self.stripes], dim=1)


class MultiGranularityHead(nn.Module):
    """Eq. 6-9: tokens (n, 1+N, C) -> class tokens (n, sum(stripes), C), before the final norm.

    Args:
        blocks: one timm Block per granularity, or an `nn.Sequential` of them for a deeper branch,
            whose earlier blocks run in full.
        rows: the number of rows that the N tokens form.
        stripes: the number of horizontal stripes at each granularity.
        backend: "auto" runs a block in full if it has an adapter, a hook or unusual parts; "torch", "triton" and
            "cuda" raise instead.
    """

    def __init__(
        self, blocks: Iterable[nn.Module], rows: int, stripes: Sequence[int] = (1, 2, 4), backend: str = "auto"
    ) -> None:
        super().__init__()
        require_choice("backend", backend, BACKENDS)
        self.blocks = nn.ModuleList(blocks)
        self.rows, self.stripes, self.backend = rows, tuple(stripes), backend
        if not self.stripes or len(self.blocks) != len(self.stripes):
            raise ValueError(f"blocks needs one entry for each of stripes={self.stripes}, got {len(self.blocks)}")
        _require_whole_rows(rows, self.stripes)
        if (refusal := self._refused(self._refusals())) is not None:
            raise ValueError(refusal)

    def _refusals(self) -> list[str | None]:
        return [] if self.backend == "reference" else [_refusal(branch) for branch in self.blocks]

    def _refused(self, refusals: list[str | None]) -> str | None:
        for index, reason in enumerate(refusals):
            if reason and self.backend != "auto":
                return f"blocks[{index}] needs backend='auto' or 'reference', because {reason}"
        return None

    def attention(self, tokens: Tensor) -> Tensor:
        """Where the class tokens look in each branch's first layer, averaged over heads: (n, sum(stripes), N)."""
        scores = [_class_scores(_layers(branch)[0], tokens) for branch in self.blocks]
        return stripe_weights(torch.stack(scores, dim=1), self.stripes).mean(2)[..., 1:]

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.ndim != 3 or (tokens.shape[1] - 1) % self.rows:
            raise ValueError(
                f"tokens must have shape (n, 1+N, C) with N a multiple of {self.rows} rows, got {tuple(tokens.shape)}"
            )
        if self.backend == "reference":
            return reference.multi_granularity(tokens, self.blocks, self.stripes)
        refusals = self._refusals()
        if (refusal := self._refused(refusals)) is not None:
            raise BackendError(refusal)
        branches = [_layers(branch) for branch in self.blocks]
        if all(reason is None for reason in refusals) and all(len(layers) == 1 for layers in branches):
            kinds = [(block.norm1.eps, block.attn.num_heads) for (block,) in branches]
            if all(kind == kinds[0] for kind in kinds):
                return class_tokens(tokens, [block for (block,) in branches], self.stripes, self.backend)

        # The branches' last layers see different normalised tokens, so they share no work.
        results = []
        for branch, layers, reason, count in zip(self.blocks, branches, refusals, self.stripes, strict=True):
            sequences = _sequences(tokens, count)
            if reason is None:
                for block in layers[:-1]:
                    sequences = block(sequences)
                sequences = class_tokens(sequences, layers[-1:], (1,), self.backend)
            else:
                sequences = branch(sequences)
            results.append(sequences[:, 0].unflatten(0, (tokens.shape[0], count)))
        return torch.cat(results, dim=1)
