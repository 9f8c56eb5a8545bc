"""Whether a module does just what its class says, so that a faster route may read its weights and skip its call."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.modules import module as every_module

_PLAIN_TENSORS = (nn.Parameter, Tensor, FakeTensor, type(None))
_ACTIVATIONS = (nn.GELU, nn.ReLU, nn.SiLU, nn.Sigmoid)


def alteration(module: nn.Module) -> str | None:
    """What has been added to `module` itself, or None."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return "has a hook"
    if "forward" in module.__dict__:
        return "has had its forward replaced"
    for weight in module._parameters.values():
        if type(weight) not in _PLAIN_TENSORS:
            return f"holds a {type(weight).__name__}"
    return None


def _stranger(module: nn.Module, name: str, known: Collection[type]) -> str | None:
    if type(module) not in known:
        return f"its {name} is a {type(module).__module__}.{type(module).__name__}"
    if reason := alteration(module):
        return f"its {name} {reason}"
    for child_name, child in module._modules.items():
        if child is not None and (reason := _stranger(child, child_name, known)):
            return reason
    return None


def block_refusal(block: Any) -> str | None:
    """Why `block` is not an unaltered timm Block with ordinary attention, whose other parts see one token at a time.

    It is asked at every call, because adapters, quantisers and hooks are added to finished models.
    """
    from timm import layers
    from timm.models.vision_transformer import Block

    if type(block).forward is not Block.forward:
        return f"it is a {type(block).__name__}, not a pre-norm timm Block"
    attention = block.attn
    if type(attention).forward is not layers.Attention.forward:
        return f"its attention is a {type(attention).__name__}, not timm's Attention"
    if type(block.norm1) not in (nn.LayerNorm, layers.LayerNorm) or block.norm1.weight is None:
        return "its first norm is not a LayerNorm with a learned scale"
    if not (isinstance(attention.q_norm, nn.Identity) and isinstance(attention.k_norm, nn.Identity)):
        return "it normalises queries and keys (qk_norm)"
    if attention.attn_drop.p:
        return "it has attention dropout"
    if getattr(attention, "gate", None) is not None:
        return "its attention is gated"
    if type(attention.qkv) is not nn.Linear:
        return f"its qkv projection is a {type(attention.qkv).__module__}.{type(attention.qkv).__name__}"
    if (
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    ):
        return "every module has a hook"
    known = (
        nn.Identity, nn.Linear, nn.Dropout, nn.LayerNorm, layers.LayerNorm, layers.Mlp, layers.DropPath, *_ACTIVATIONS,
        type(block), type(attention), layers.LayerScale, layers.GluMlp, layers.SwiGLU, layers.GELU, layers.GELUTanh,
        layers.activations.QuickGELU,
    )  # fmt: skip
    return _stranger(block, "block", known)


def is_standard(block: Any) -> bool:
    """Whether a block that passes `block_refusal` has only biased linear layers, norms and an activation."""
    from timm.layers import Mlp

    attention, mlp, norms = block.attn, block.mlp, (block.norm1, block.norm2)
    if type(mlp) is not Mlp or not all(isinstance(norm, nn.LayerNorm) for norm in norms):
        return False
    unused = (getattr(attention, "norm", mlp.norm), mlp.norm)
    return (
        all(type(module) is nn.Identity for module in unused)
        and all(layer.bias is not None for layer in (*norms, attention.qkv, attention.proj, mlp.fc1, mlp.fc2))
        and not any(dropout.p and dropout.training for dropout in (attention.proj_drop, mlp.drop1, mlp.drop2))
    )


def drop_probability(drop_path: Any) -> float:
    """The share of samples that a block's `drop_path1` or `drop_path2` drops now."""
    return getattr(drop_path, "drop_prob", 0.0) if drop_path.training else 0.0
