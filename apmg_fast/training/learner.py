"""A model with its loss and optimiser: one training step, and the state that resumes it."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from timm.layers import Attention
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import get_ema_multi_avg_fn

from apmg_fast import ranks
from apmg_fast.data.transforms import flip_and_crop, frame_erasure, random_erasing
from apmg_fast.devices import autocast, pick_dtype
from apmg_fast.graphs import Replayed
from apmg_fast.models.apmg import APMG
from apmg_fast.models.base import VideoModel
from apmg_fast.training.settings import Execution, Training


class Objective(nn.Module):
    """This rank's clips -> the loss of the global batch, and the spread of its embeddings."""

    def __init__(self, model: VideoModel, criterion: nn.Module) -> None:
        super().__init__()
        self.model, self.criterion = model, criterion

    def forward(self, video: Tensor, cameras: Tensor, erased: Tensor | None, labels: Tensor) -> tuple[Tensor, Tensor]:
        # Gathered before the neck, so that its batch norm and the triplet mining see every rank's clips.
        features = ranks.gather_with_gradient(self.model(video, cameras, erased).float())
        spread = F.normalize(features.detach().flatten(1)).var(0, correction=0).sum()
        return self.criterion(features, labels), spread


def rate_factor(training: Training, step: int, steps_per_epoch: int) -> float:
    """The learning rate at `step`, as a share of its peak."""
    total = training.epochs * steps_per_epoch
    warmup = min(training.warmup_epochs * steps_per_epoch, total // 2)
    if step < warmup:
        return (step + 1) / warmup
    if training.schedule == "steps":
        return 0.1 ** min(2, step // (training.step_epochs * steps_per_epoch))
    return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2


def _optimizer(objective: Objective, training: Training, device: torch.device) -> torch.optim.Optimizer:
    model = objective.model
    scaled = [(module, training.new_rate_scale) for module in (objective.criterion, *model.new_modules())]
    if isinstance(model, APMG):
        scaled.append((model.embed, training.embedding_rate_scale))
    scales = {parameter: scale for module, scale in scaled for parameter in module.parameters()}
    by_scale: dict[float, list[nn.Parameter]] = {}
    for parameter in objective.parameters():
        if parameter.requires_grad:
            by_scale.setdefault(scales.get(parameter, 1.0), []).append(parameter)
    groups = [{"params": group, "peak": training.learning_rate * scale} for scale, group in by_scale.items()]
    on_gpu = device.type == "cuda"
    for group in groups if on_gpu else ():  # a graph would keep a number as it was when captured
        group["lr"] = torch.zeros((), device=device)
    options: dict[str, Any] = {"lr": training.learning_rate, "weight_decay": training.weight_decay, "fused": True}
    if training.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=0.9, **options)
        # Fused SGD leaves new momentum uninitialised if fp16 scaling skips the first step.
        for parameters in by_scale.values():
            for parameter in parameters:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer
    return torch.optim.Adam(groups, decoupled_weight_decay=training.optimizer == "adamw", capturable=on_gpu, **options)


def choose_attention(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """On a CPU in bf16, SDPA's backward pass is slower than two matrix products and a softmax:
    a ViT-Tiny block at 65 tokens takes 35 ms with it and 16 ms without."""
    if device.type == "cpu" and dtype == torch.bfloat16:
        for module in model.modules():
            if isinstance(module, Attention):
                module.fused_attn = False  # type: ignore[misc]


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name.removeprefix(f"{prefix}/"): tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")
    }


class Learner:
    """`result` is the model to keep: the one being trained, or its moving average."""

    def __init__(
        self, model: VideoModel, criterion: nn.Module, training: Training, execution: Execution, device: torch.device
    ) -> None:
        self.training, self.device = training, device
        self.dtype = pick_dtype(execution.precision, device, training=True)
        model.grad_checkpointing |= execution.grad_checkpointing
        choose_attention(model, device, self.dtype)
        self.objective = Objective(model, criterion).to(device).train()
        self.result = copy.deepcopy(model).requires_grad_(False) if training.averaging else model
        self.optimizer = _optimizer(self.objective, training, device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.forward: Any = self.objective
        if ranks.count() > 1:  # a buffer is either the same on every rank, or not read by a training step
            self.forward = DistributedDataParallel(
                self.objective, broadcast_buffers=False, gradient_as_bucket_view=True
            )
        if execution.compile:
            self.forward = torch.compile(self.forward, dynamic=False)
        # A cycle would keep the weights, and the ranks' threads, alive after the run. Those can abort the exit.
        me = weakref.proxy(self)
        self.update = Replayed(
            lambda *inputs: me._update(*inputs), self.objective, device, patience=2, state=lambda: me._changing()
        )
        self.update.may_capture &= ranks.count() == 1

    def _augment(self, frames: Tensor) -> tuple[Tensor, Tensor | None]:
        training, model = self.training, self.objective.model
        video = flip_and_crop(frames, training.flip_probability, training.padding).movedim(-1, 2)
        options: dict[str, Any] = {
            "fill": training.erase_fill,
            "inplace": True,
            "normalisation": (model.mean, model.std),
        }
        if training.erasing == "fse":
            return frame_erasure(
                video, training.erase_probability, training.erase_height, training.erase_width, **options
            )
        if training.erasing == "random":
            return random_erasing(video, training.erase_probability, **options)
        return video, None

    def step(self, frames: Tensor, cameras: list[int], labels: list[int], rate: float) -> Tensor:
        """Learn from this rank's uint8 clips; `labels` cover all ranks. Returns loss and spread, on the device."""
        video, erased = self._augment(frames)
        shown = torch.tensor(cameras).masked_fill(torch.rand(len(cameras)) < self.training.camera_dropout, -1)
        for group in self.optimizer.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(group["peak"] * rate)
            else:
                group["lr"] = group["peak"] * rate
        return self.update(video, shown, torch.tensor(labels), *([] if erased is None else [erased]))

    def _changing(self) -> list[Tensor]:
        """Every tensor that `_update` writes to."""
        models = [self.objective, self.result] if self.training.averaging else [self.objective]
        moments = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        scaling = [tensor for tensor in (self.scaler._scale, self.scaler._growth_tracker) if tensor is not None]
        return [*(tensor for model in models for tensor in model.state_dict().values()), *moments, *scaling]

    def _update(self, video: Tensor, cameras: Tensor, labels: Tensor, erased: Tensor | None = None) -> Tensor:
        training = self.training
        self.optimizer.zero_grad()
        with autocast(self.device, self.dtype):
            loss, spread = self.forward(video, cameras, erased, labels)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        if training.clip_gradients:
            nn.utils.clip_grad_norm_(self.objective.parameters(), training.clip_gradients, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if training.averaging:
            average, current = (
                [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
                for model in (self.result, self.objective.model)
            )
            get_ema_multi_avg_fn(training.averaging)(average, current, 0)
        return torch.stack([loss.detach(), spread])

    def is_finite(self) -> bool:
        return bool(nn.utils.get_total_norm(list(self.objective.parameters())).isfinite())

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Tensors, and the loss scaler's numbers."""
        tensors = prefixed("objective", self.objective.state_dict())
        for index, state in self.optimizer.state_dict()["state"].items():
            tensors |= prefixed(f"optimizer/{index}", state)
        if self.training.averaging:
            tensors |= prefixed("average", self.result.state_dict())
        return tensors, self.scaler.state_dict()

    def load_state(self, tensors: Mapping[str, Tensor], scaler: dict[str, Any]) -> None:
        self.objective.load_state_dict(under("objective", tensors))
        states: dict[int, dict[str, Tensor]] = {}
        for key, tensor in under("optimizer", tensors).items():
            index, name = key.split("/")
            states.setdefault(int(index), {})[name] = tensor.clone()
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": states})
        if self.training.averaging:
            self.result.load_state_dict(under("average", tensors))
        if scaler:
            self.scaler.load_state_dict(scaler)
