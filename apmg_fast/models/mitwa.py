"""The second model: a ResNet with global and part branches, channel-attention fusion and MI-TWA."""

from __future__ import annotations

from typing import Any

import torch
from timm.models import ResNet, checkpoint_seq
from torch import Tensor, nn
from torch.nn import functional as F

from apmg_fast import ops
from apmg_fast.models.base import Explanation, VideoModel
from apmg_fast.models.config import MITWAConfig
from apmg_fast.models.repeats import each_once, repeated
from apmg_fast.nn import ReIDLoss
from apmg_fast.nn.convolutions import fold_norms
from apmg_fast.ops.mitwa import stripe_bounds

_FUSION_REDUCTION = 16


class _BranchLoss(nn.Module):
    """Eq. 8 on the global feature, plus its mean over the parts."""

    def __init__(self, config: MITWAConfig, width: int, identities: int) -> None:
        super().__init__()
        self.width, self.count = width, config.part_count
        options: dict[str, Any] = {"margin": config.margin, "triplet": config.triplet, "local_weight": 1.0}
        self.whole = ReIDLoss(1, width, identities, **options)
        self.parts = ReIDLoss(self.count, config.part_width, identities, **options) if self.count else None

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        loss = self.whole(features[:, None, : self.width], labels)
        if self.parts is None:
            return loss
        return loss + self.parts(features[:, self.width :].unflatten(1, (self.count, -1)), labels) / self.count


class MITWA(VideoModel):
    """Returns the joined feature (B, C + part_count * part_width), the global part first."""

    config: MITWAConfig

    def __init__(self, name: str, config: MITWAConfig, resnet: Any, backend: str) -> None:
        super().__init__(name, config, resnet)
        if not issubclass(type(resnet), ResNet):
            raise ValueError(f"backbone {config.backbone} is not one of timm's ResNets")
        if backend in ("triton", "cuda"):
            raise ValueError(f"{name} has no {backend} kernels; use backend auto, torch or reference")
        self.backend, self.channels = backend, resnet.num_features
        self.stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool)
        self.trunk = nn.Sequential(*resnet.layer1, *resnet.layer2, *resnet.layer3)
        conv4_channels = resnet.feature_info[-2]["num_chs"]
        self.whole = nn.Sequential(
            nn.Conv2d(conv4_channels, self.channels, 1, bias=False), nn.BatchNorm2d(self.channels)
        )
        if not config.part_count:
            return

        self.conv5 = resnet.layer4
        for module in self.conv5.modules():  # conv_5 keeps conv_4's resolution
            if isinstance(module, nn.Conv2d):
                module.stride = (1, 1)
            elif isinstance(module, nn.AvgPool2d):
                module.kernel_size = module.stride = 1
        part_channels = config.part_count * config.part_width
        self.bottlenecks = nn.Sequential(  # one group for each stripe
            nn.Conv1d(config.part_count * self.channels, part_channels, 1, groups=config.part_count, bias=False),
            nn.BatchNorm1d(part_channels),
            nn.ReLU(),
            nn.Flatten(),
        )
        joined = self.channels + part_channels
        hidden = max(1, joined // _FUSION_REDUCTION)
        self.fusion = nn.Sequential(nn.Linear(joined, hidden), nn.ReLU(), nn.Linear(hidden, joined), nn.Sigmoid())

    def _run(self, blocks: nn.Sequential, maps: Tensor) -> Tensor:
        return checkpoint_seq(blocks, maps) if self.grad_checkpointing and torch.is_grad_enabled() else blocks(maps)

    def _frame_features(self, video: Tensor, distinct: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Fused features (B, T, C + parts * D), and the last map's mean activation (B, T, rows, columns)."""
        frames = self._normalised(each_once(video, distinct)[None])[0]
        maps = self._run(self.trunk, self.stem(frames.contiguous(memory_format=torch.channels_last)))
        # With fixed statistics the global branch is affine, so the mean may come first.
        features = self.whole(maps if self.whole[1].training else maps.mean((2, 3), keepdim=True)).mean((2, 3))
        if self.config.part_count:
            maps = self._run(self.conv5, maps)
            # Slices rather than adaptive pooling, whose backward pass on a GPU is not deterministic.
            rows = maps.mean(3)
            stripes = [
                rows[:, :, start:end].mean(2) for start, end in stripe_bounds(rows.shape[2], self.config.part_count)
            ]
            features = torch.cat([features, self.bottlenecks(torch.cat(stripes, dim=1)[..., None])], dim=1)
            features = features + features * self.fusion(features)
        activations = maps.detach().mean(1, dtype=torch.float32)
        return repeated(features, video, distinct), repeated(activations, video, distinct)

    def _weights(self, activations: Tensor, erased: Tensor | None) -> Tensor:
        config, length = self.config, activations.shape[1]
        if config.weighting == "equal" or not config.part_count:
            return activations.new_full((*activations.shape[:2], config.part_count or 1), 1 / length)
        if erased is not None:
            erased = F.adaptive_avg_pool2d(erased.float(), (activations.shape[2], activations.shape[3]))
        return ops.mitwa_weights(
            activations, erased, parts=config.part_count, normalise=config.weighting, backend=self.backend
        )

    def _features(
        self, video: Tensor, cameras: Tensor | None, erased: Tensor | None, distinct: Tensor | None
    ) -> Tensor:
        features, activations = self._frame_features(video, distinct)
        if not self.config.part_count:
            return features.mean(1)
        parts = features[..., self.channels :].unflatten(2, (self.config.part_count, -1))
        parts = (self._weights(activations, erased)[..., None] * parts).sum(1)  # Eq. 4
        return torch.cat([features[..., : self.channels].mean(1), parts.flatten(1)], dim=1)  # Eq. 5

    def _explain(self, video: Tensor, cameras: Tensor | None) -> Explanation:
        activations = self._frame_features(video)[1]
        return Explanation(self._weights(activations, None), activations, None)

    @property
    def feature_width(self) -> int:
        return self.channels + self.config.part_count * self.config.part_width

    def _fold(self, dtype: torch.dtype, int8: bool) -> None:
        if int8 and (dtype != torch.float32 or type(self.stem[2]) is not nn.ReLU):
            raise ValueError(
                f"int8 needs a ResNet with ReLU, and fp32 around it; got {self.config.backbone} in {dtype}"
            )
        if int8 or self.backend != "reference":
            fold_norms(self.stem, dtype)
            for layers in (self.trunk, self.conv5) if self.config.part_count else (self.trunk,):
                fold_norms(layers, torch.int8 if int8 else dtype)

    def criterion(self, identities: int) -> nn.Module:
        return _BranchLoss(self.config, self.channels, identities)

    def new_modules(self) -> list[nn.Module]:
        return [self.whole, self.bottlenecks, self.fusion] if self.config.part_count else [self.whole]
