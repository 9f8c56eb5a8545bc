"""The processes that torchrun starts. Without it there is one, and everything here is trivial."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

Value = TypeVar("Value")
Error = TypeVar("Error", bound=Exception)


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    # Flags travel as CPU tensors over gloo, so that reading one never waits for a GPU.
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def index() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def is_first() -> bool:
    return index() == 0


def any_rank(flag: bool) -> bool:
    if count() == 1:
        return flag
    total = torch.tensor(int(flag))
    dist.all_reduce(total)
    return bool(total)


def copy_from_first(tensors: Iterable[Tensor]) -> None:
    if count() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, 0)


def gather_objects(value: Value) -> list[Value]:
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def from_first(value: Value) -> Value:
    values = [value]
    if count() > 1:
        dist.broadcast_object_list(values, device=torch.device("cpu"))
    return values[0]


def first_error(error: Error | None) -> Error | None:
    """Any rank's error, on every rank, so that all stop together."""
    return next(filter(None, gather_objects(error))) if any_rank(error is not None) else None


def gather_with_gradient(local: Tensor) -> Tensor:
    """Join every rank's rows, for a loss that all ranks then compute in full.

    Each rank back-propagates only through its own rows, and DDP averages where the sum is needed,
    so their gradient is multiplied by the number of ranks.
    """
    if count() == 1:
        return local
    shares = [torch.empty_like(local) for _ in range(count())]
    dist.all_gather(shares, local.detach().contiguous())
    shares[index()] = local.detach() + count() * (local - local.detach())
    return torch.cat(shares)
