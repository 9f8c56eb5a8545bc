"""What training and retrieval need from either model."""

from __future__ import annotations

import abc
import contextlib
import copy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from apmg_fast.models.config import ModelConfig
from apmg_fast.ops.pixels import normalise
from apmg_fast.ops.record import HALVES


class Explanation(NamedTuple):
    frame_weights: Tensor  # (B, T, groups): each frame's share in each pooled feature
    activations: Tensor  # (B, T, rows, columns)
    partition: Tensor | None  # (B, T, patch rows, patch columns): the part that CAP puts each patch in


class VideoModel(nn.Module, abc.ABC):
    """Maps clips (B, T, 3, height, width), as uint8 or normalised with `mean` and `std`, to features."""

    def __init__(self, name: str, config: ModelConfig, backbone: nn.Module) -> None:
        super().__init__()
        self.name, self.config = name, config
        pretraining = dict(backbone.pretrained_cfg)  # type: ignore[arg-type]
        self.mean, self.std = tuple(pretraining["mean"]), tuple(pretraining["std"])
        self.grad_checkpointing = False
        self.precision: torch.dtype | None = None

    def forward(
        self, video: Tensor, cameras: Tensor | None = None, erased: Tensor | None = None, distinct: Tensor | None = None
    ) -> Tensor:
        """`cameras` (B,) are indices, and `erased` (B, T, H, W) marks erased pixels. A model ignores
        the one that it has no use for.

        `distinct` has the ascending places, of B * T, of the frames that start a clip or differ from the one before.
        Only those go through the backbone, and in `eval` mode the result is the same.
        """
        with self._computing(video):
            return self._features(video, cameras, erased, distinct)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """As in timm: compute the backbone's activations again in the backward pass, instead of keeping them."""
        self.grad_checkpointing = enable

    def explain(self, video: Tensor, cameras: Tensor | None = None) -> Explanation:
        with self._computing(video):
            return self._explain(video, cameras)

    @abc.abstractmethod
    def _features(
        self, video: Tensor, cameras: Tensor | None, erased: Tensor | None, distinct: Tensor | None
    ) -> Tensor: ...

    @abc.abstractmethod
    def _explain(self, video: Tensor, cameras: Tensor | None) -> Explanation: ...

    @abc.abstractmethod
    def _fold(self, dtype: torch.dtype, int8: bool) -> None:
        """Do once, in place, what every call would otherwise do to the weights."""

    @property
    @abc.abstractmethod
    def feature_width(self) -> int:
        """The number of values in a clip's features."""

    @abc.abstractmethod
    def criterion(self, identities: int) -> nn.Module:
        """A new loss module, called with features and labels."""

    @abc.abstractmethod
    def new_modules(self) -> list[nn.Module]:
        """The parts that the pretrained backbone does not have."""

    def _computing(self, video: Tensor) -> contextlib.AbstractContextManager[Any]:
        """Check the clips, and enter the precision that the model was frozen for."""
        size = (3, self.config.height, self.config.width)
        if (
            video.ndim != 5
            or tuple(video.shape[2:]) != size
            or not (video.is_floating_point() or video.dtype == torch.uint8)
        ):
            raise ValueError(
                f"video must be uint8 or normalised floats of shape (B, T, {', '.join(map(str, size))}), "
                f"got {video.dtype} of shape {tuple(video.shape)}"
            )
        if not video.shape[1]:
            raise ValueError(f"video needs at least one frame in a clip, got shape {tuple(video.shape)}")
        return contextlib.nullcontext() if self.precision is None else torch.autocast(video.device.type, self.precision)

    def _normalised(self, video: Tensor) -> Tensor:
        return normalise(video, (self.mean, self.std), next(self.parameters()).dtype)

    def freeze(self, dtype: torch.dtype | None = None, *, int8: bool = False) -> Self:
        """An inference copy with the same `state_dict`, which does not follow later changes to this model.

        With a 16-bit `dtype` it runs under that autocast, and its linear layers are cast once instead of at every call.
        With `int8`, the backbone multiplies in 8-bit integers.
        """
        frozen = copy.deepcopy(self).eval().requires_grad_(False)
        frozen.precision = dtype if dtype in HALVES else None
        for module in frozen.modules():
            if dtype is not None and isinstance(module, nn.Linear):
                module.to(dtype)
        frozen._fold(dtype or next(self.parameters()).dtype, int8)
        return frozen
