"""Make functions that launch kernels into PyTorch operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

Launcher = TypeVar("Launcher", bound=Callable[..., Any])


def _is_traced(first: Tensor) -> bool:
    return torch.compiler.is_compiling() or type(first) is not Tensor or is_in_torch_dispatch_mode()


def operator(
    name: str,
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[[Launcher], Launcher]:
    """Register the decorated function as `torch.ops.apmg_fast.<name>`, differentiable if it has a `backward`.

    Only compilers and tracers go through the dispatcher. It takes the host longer than these kernels take a GPU.
    """

    def register(function: Launcher) -> Launcher:
        registered = torch.library.custom_op(f"apmg_fast::{name}", function, mutates_args=())
        registered.register_fake(fake)
        direct: Callable[..., Any] = function
        if save and backward:
            registered.register_autograd(backward, setup_context=save)

            def forward(ctx: Any, *inputs: Any) -> Any:
                output = function(*inputs)
                save(ctx, inputs, output)
                return output

            methods = {"forward": staticmethod(forward), "backward": staticmethod(once_differentiable(backward))}
            direct = cast(Any, type(name, (torch.autograd.Function,), methods)).apply

        def call(*inputs: Any) -> Any:
            return (registered if _is_traced(inputs[0]) else direct)(*inputs)

        return cast(Launcher, call)

    return register
