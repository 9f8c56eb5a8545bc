"""An op as one record, which is all that the choice of backend, `doctor` and the sweep know about it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True, eq=False)
class Op:
    """
    Attributes:
        example: the op's named sizes in ViT-B. They are those that select a binary, so never the batch or the
            clip's length.
        example_dtypes: from the dtype of the products, that of each tensor as a model under autocast passes it.
        inputs: from sizes, a number of frames and a generator, the op's tensors for a check, on the generator's
            device and in any dtype. Those that get a gradient require one.
        run: from a backend's variant, sizes, the dtype of the products and those tensors, the op's results.
    """

    name: str
    example: Any
    example_dtypes: Callable[[torch.dtype], Sequence[torch.dtype | None]]
    inputs: Callable[[Any, int, torch.Generator], Sequence[Tensor]]
    run: Callable[..., tuple[Tensor, ...]]
    kernel_dtypes: tuple[torch.dtype, ...] = (torch.float32, *HALVES)
    differentiable: bool = True

    def __post_init__(self) -> None:
        OPS[self.name] = self

    def example_call(self, device: torch.device, dtype: torch.dtype) -> Signature:
        return Signature(self, self.example, device, dtype, tuple(self.example_dtypes(dtype)), self.differentiable)


OPS: dict[str, Op] = {}


class Signature(NamedTuple):
    """All about a call that can change which binary runs."""

    op: Op
    sizes: Any
    device: torch.device
    dtype: torch.dtype  # of the products
    dtypes: tuple[torch.dtype | None, ...]  # of each tensor; None for one that is left out
    backward: bool

    def __str__(self) -> str:
        sizes = " ".join(f"{name}={size}" for name, size in self.sizes._asdict().items())
        dtypes = ", ".join(map(str, self.dtypes))
        passes = "forward + backward" if self.backward else "forward"
        return f"{self.op.name}({dtypes}) in {self.dtype}, {sizes}, {passes}".replace("torch.", "")


def normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, device=generator.device)
