"""A model or a loss that a caller in Python brings to a run."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from apmg_fast.models.base import VideoModel
from apmg_fast.models.factory import outline

Loss = Callable[[Tensor, Tensor], Tensor]
Merge = Callable[[VideoModel], VideoModel]


class _Criterion(nn.Module):
    """A loss that is a module becomes a child, and so is trained and saved."""

    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        loss = self.loss(features, labels)
        if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
            got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"loss must return a scalar tensor that has a gradient; it returned {got}")
        return loss.float()


@dataclass(frozen=True)
class Own:
    """`merge` turns a copy of a changed `model` into one that `create_model` could have built."""

    model: VideoModel | None = None
    loss: Loss | None = None
    merge: Merge | None = None

    def __post_init__(self) -> None:
        if self.loss is not None and not callable(self.loss):
            raise ValueError(f"loss must be a function or module of features and labels; got {self.loss!r}")
        if self.model is None:
            if self.merge:
                raise ValueError("merge is for a model that you have built; pass that as model")
            return
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise ValueError("the model has no weight that requires a gradient; to fine-tune, pass from_checkpoint")
        wanted, got = (
            {(name, tensor.shape) for name, tensor in model.state_dict().items()}
            for model in (outline(self.model.name, **self.model.config.values()), self.stored(self.model))
        )
        if odd := sorted(got - wanted) or sorted(wanted - got):
            raise ValueError(
                f"the checkpoint would not open, because the model differs from {self.model.name} in tensors such as "
                f"{odd[0][0]}; pass merge=, a function that folds your changes into the model's own weights"
            )

    def parts(self) -> list[str]:
        return [name for name in ("model", "loss") if getattr(self, name) is not None]

    def model_for(self, cameras: int) -> VideoModel:
        assert self.model is not None
        if (built := self.model.config.values().get("cameras", 0)) not in (0, cameras):
            raise ValueError(f"the model has {built} camera embeddings; for this data build it with {cameras} or 0")
        return self.model

    def criterion(self) -> nn.Module:
        assert self.loss is not None
        return _Criterion(self.loss)

    def stored(self, model: VideoModel) -> VideoModel:
        if self.merge is None:
            return model
        merged = self.merge(copy.deepcopy(model))
        if not isinstance(merged, VideoModel):
            raise ValueError(f"merge must return the model; it returned {type(merged).__name__}")
        return merged
