"""Train low-rank adapters (LoRA) on a frozen backbone, and save an ordinary checkpoint.

    python examples/lora.py DATA OUT

`apmg-fast data synthesize --out DATA` makes data to try it on. The rate is not tuned.
"""

import sys
from typing import Any

import torch
from torch import nn

import apmg_fast


class LoRA(nn.Module):
    """A linear layer plus `up @ down`, which starts at zero."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn(rank, base.in_features) * base.in_features**-0.5)
        self.up = nn.Parameter(torch.zeros(base.out_features, rank))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + x @ self.down.T @ self.up.T

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        self.base.weight += self.up @ self.down
        return self.base


def adapt(model: Any, rank: int = 8) -> Any:
    """Freeze the shared layers and adapt their attention. CAP and the head, which are new or small, train in full."""
    for block in model.blocks.requires_grad_(False):
        block.attn.qkv, block.attn.proj = LoRA(block.attn.qkv, rank), LoRA(block.attn.proj, rank)
    return model


def merge(model: Any) -> Any:
    """The trainer calls this on a copy whenever it saves or scores."""
    for block in model.blocks:
        block.attn.qkv, block.attn.proj = block.attn.qkv.merged(), block.attn.proj.merged()
    return model


def main(data: str, out: str) -> None:
    torch.manual_seed(0)
    model = adapt(apmg_fast.create_model("apmg_tiny", height=128, width=64))
    metrics = apmg_fast.train(
        data, model, out=out, merge=merge, recipe="quick", optimizer="adamw", learning_rate=3e-4, epochs=20
    )
    print(f"mAP {metrics['mAP']:.3f}. `apmg_fast.load({out!r})` opens the model without this file.")


if __name__ == "__main__":
    main(*sys.argv[1:])
