"""What training and retrieval need from either model."""

from __future__ import annotations

import abc
import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from apmg_fast.models.config import ModelConfig


class Explanation(NamedTuple):
    frame_weights: Tensor  # (B, T, groups): each frame's share in each pooled feature
    activations: Tensor  # (B, T, rows, columns)
    partition: Tensor | None  # (B, T, patch rows, patch columns): the part that CAP puts each patch in


class VideoModel(nn.Module, abc.ABC):
    """Maps clips (B, T, 3, height, width), normalised with `mean` and `std`, to features."""

    def __init__(self, name: str, config: ModelConfig, backbone: nn.Module) -> None:
        super().__init__()
        self.name, self.config = name, config
        pretraining = dict(backbone.pretrained_cfg)  # type: ignore[arg-type]
        self.mean, self.std = tuple(pretraining["mean"]), tuple(pretraining["std"])
        self.grad_checkpointing = False

    @abc.abstractmethod
    def forward(self, video: Tensor, cameras: Tensor | None = None, erased: Tensor | None = None) -> Tensor:
        """`cameras` (B,) are indices, and `erased` (B, T, H, W) marks erased pixels. A model ignores
        the one that it has no use for."""

    @abc.abstractmethod
    def explain(self, video: Tensor, cameras: Tensor | None = None) -> Explanation: ...

    @abc.abstractmethod
    def criterion(self, identities: int) -> nn.Module:
        """A new loss module, called with features and labels."""

    @abc.abstractmethod
    def new_modules(self) -> list[nn.Module]:
        """The parts that the pretrained backbone does not have."""

    def _require_clips(self, video: Tensor) -> None:
        size = (3, self.config.height, self.config.width)
        if video.ndim != 5 or tuple(video.shape[2:]) != size or not video.is_floating_point():
            raise ValueError(
                f"video must be normalised floats of shape (B, T, {', '.join(map(str, size))}), "
                f"got {video.dtype} of shape {tuple(video.shape)}"
            )
        if not video.shape[1]:
            raise ValueError(f"video needs at least one frame in a clip, got shape {tuple(video.shape)}")

    def freeze(self, dtype: torch.dtype | None = None) -> Self:
        """An inference copy, which does not follow later changes to this model.

        If it will run under autocast, `dtype` casts the linear layers once instead of at every call.
        """
        frozen = copy.deepcopy(self).eval().requires_grad_(False)
        for module in frozen.modules():
            if dtype is not None and isinstance(module, nn.Linear):
                module.to(dtype)
        return frozen
