"""The seam that changes how a frozen ResNet's convolutions are computed, with the same `state_dict`."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from apmg_fast.nn.plain import alteration
from apmg_fast.ops.int8_conv import RoundedKernel, convolve, rounded_kernel


class _StandIn(nn.Module):
    """Holds another module's state under the same names, and computes nothing."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self._parameters.update(original._parameters)
        self._buffers.update(original._buffers)

    def forward(self, x: Tensor) -> Tensor:
        return x


class _FoldedConv(_StandIn):
    """A convolution and the batch norm after it, as one."""

    weight: Tensor
    bias: Tensor | None
    folded: Tensor
    shift: Tensor
    steps: Tensor
    gains: Tensor
    missed: Tensor

    def __init__(self, conv: Any, eps: float) -> None:
        super().__init__(conv)
        self.geometry, self.groups, self.eps = (conv.stride, conv.padding, conv.dilation), conv.groups, eps

    @torch.no_grad()
    def fold(self, norm: Any, dtype: torch.dtype) -> None:
        statistics = norm.running_mean, norm.running_var, self.eps, norm.weight, norm.bias
        weight, shift = nn.utils.fuse_conv_bn_weights(self.weight, self.bias, *statistics)
        if dtype == torch.int8 and self.groups == 1 and weight.shape[1] % 2 == 0:
            kept = dict(
                zip(("folded", "steps", "gains", "missed", "shift"), (*rounded_kernel(weight), shift), strict=True)
            )
        else:
            dtype = dtype if dtype.is_floating_point else weight.dtype
            kept = {"folded": weight.to(dtype, memory_format=torch.channels_last), "shift": shift.to(dtype)}
        for name, tensor in kept.items():
            self.register_buffer(name, tensor.detach(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.folded.dtype == torch.int8:
            return convolve(
                x, RoundedKernel(self.folded, self.steps, self.gains, self.missed), self.shift, *self.geometry
            )
        return F.conv2d(x, self.folded, self.shift, *self.geometry, self.groups)


def _fold(layers: nn.Module, dtype: torch.dtype | None) -> None:
    for parent in layers.modules():
        for conv, norm in itertools.pairwise(parent.children()):
            if isinstance(conv, _FoldedConv):
                conv.fold(norm, dtype or conv.folded.dtype)


def _fold_again(layers: nn.Module, _: Any) -> None:
    _fold(layers, None)


def fold_norms(layers: nn.Module, dtype: torch.dtype) -> None:
    """In place, for timm's ResNet layers, where a norm that is the next child after a convolution takes its output.

    `dtype` is that of the products. int8 needs a CPU, and inputs that are nowhere negative.
    """
    for parent in list(layers.modules()):
        for (name, conv), (norm_name, norm) in itertools.pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d and not (alteration(conv) or alteration(norm)):
                setattr(parent, name, _FoldedConv(conv, norm.eps))
                setattr(parent, norm_name, _StandIn(norm))
    _fold(layers, dtype)
    layers.register_load_state_dict_post_hook(_fold_again)
