"""APMG: CAP, a vision transformer, the multi-granularity head and temporal cosine pooling."""

from __future__ import annotations

import copy
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from apmg_fast.models.base import Explanation, VideoModel
from apmg_fast.models.config import APMGConfig
from apmg_fast.models.repeats import each_once, repeated
from apmg_fast.nn import (
    CAPEmbed,
    FastBlocks,
    MultiGranularityHead,
    ReIDLoss,
    TemporalCosinePool,
    TemporalMeanPool,
    UnsortedEmbed,
)
from apmg_fast.nn.granularity import StripeMeans
from apmg_fast.ops.pixels import Statistics, normalise
from apmg_fast.ops.windows import Windows


class PlainEmbed(nn.Module):
    """The ViT's own patches: Table 2, setting 1."""

    def __init__(self, projection: nn.Conv2d) -> None:
        super().__init__()
        self.projection = projection

    def forward(self, video: Tensor, normalisation: Statistics | None = None) -> Tensor:
        video = normalise(video, normalisation, self.projection.weight.dtype)
        return self.projection(video.flatten(0, 1)).flatten(2).mT.unflatten(0, video.shape[:2])


def _embedding(config: APMGConfig, vit: Any, backend: str) -> nn.Module:
    if config.embedding == "plain":
        return PlainEmbed(vit.patch_embed.proj)
    shared: dict[str, Any] = {"patch": config.patch, "window": config.window, "parts": config.parts, "backend": backend}
    if config.embedding == "unsorted":
        return UnsortedEmbed(vit.embed_dim, **shared)
    return CAPEmbed(
        vit.embed_dim,
        reduction=config.reduction,
        raster_path=config.raster_path,
        compare_to=config.compare_to,
        score_grad=config.score_grad,
        temperature=config.temperature,
        **shared,
    )


class APMG(VideoModel):
    """Returns (B, sum(stripes), C). A camera that is negative, unknown or None gets the neutral embedding, zero."""

    config: APMGConfig

    def __init__(self, name: str, config: APMGConfig, vit: Any, backend: str) -> None:
        super().__init__(name, config, vit)
        plain_vit = isinstance(vit, VisionTransformer) and vit.has_class_token and vit.num_prefix_tokens == 1
        if not plain_vit or vit.no_embed_class or vit.pos_embed is None:
            raise ValueError(f"backbone {config.backbone} is not a plain ViT with a class token and learned positions")
        plain = config.embedding == "plain"
        side = vit.patch_embed.patch_size[0] if plain else config.patch * config.window
        if config.height % side or config.width % side:
            raise ValueError(f"height and width must be multiples of {side}, got {config.height} x {config.width}")
        layers = config.layers or len(vit.blocks)
        if not config.branch_layers <= layers <= len(vit.blocks):
            raise ValueError(
                f"layers must be from branch_layers, {config.branch_layers}, to {len(vit.blocks)}; got {layers}"
            )
        self.grid, self.parts = (config.height // side, config.width // side), 1 if plain else config.parts

        self.embed = _embedding(config, vit, backend)
        self.class_token = vit.cls_token
        self.positions = nn.Parameter(torch.zeros(1, 1 + self.grid[0] * self.grid[1] * self.parts, vit.embed_dim))
        self.cameras = nn.Embedding(config.cameras, vit.embed_dim) if config.cameras else None
        self.norm_pre = vit.norm_pre
        shared = layers - config.branch_layers
        self.blocks = FastBlocks(*vit.blocks[:shared], backend=backend if backend in ("reference", "torch") else "auto")
        self.head: MultiGranularityHead | StripeMeans
        if config.branch_layers:
            branches = [nn.Sequential(*copy.deepcopy(vit.blocks[shared:layers])) for _ in config.stripes]
            self.head, self.norm = MultiGranularityHead(branches, self.grid[0], config.stripes, backend), vit.norm
        else:
            self.head, self.norm = StripeMeans(self.grid[0], config.stripes), nn.Identity()
        self.pool = TemporalCosinePool(backend) if config.pooling == "cosine" else TemporalMeanPool()

    @torch.no_grad()
    def start_from(self, vit: Any) -> None:
        """Fill the parts whose shapes differ from the ViT's with their nearest equivalents."""
        if isinstance(self.embed, CAPEmbed | UnsortedEmbed):
            self.embed.start_from(vit.patch_embed.proj)
        positions = resample_abs_pos_embed(vit.pos_embed, list(self.grid), list(vit.patch_embed.grid_size))
        self.positions.copy_(torch.cat([positions[:, :1], positions[:, 1:].repeat_interleave(self.parts, 1)], dim=1))
        if self.cameras is not None:
            self.cameras.weight.zero_()

    def _patches(self, video: Tensor, distinct: Tensor | None) -> Tensor:
        """(n, N, C). CAP compares a frame with its whole clip, in which repeats count unless it is all one frame."""
        statistics = self.mean, self.std
        if distinct is None or (self.config.embedding == "cap" and distinct.shape[0] > video.shape[0]):
            return each_once(self.embed(video, statistics), distinct)
        return self.embed(each_once(video, distinct)[:, None], statistics)[:, 0]

    def _tokens(self, patches: Tensor, video: Tensor, cameras: Tensor | None, distinct: Tensor | None = None) -> Tensor:
        """Eq. 1-3: the input of the head, (n, 1+N, C)."""
        tokens = F.pad(patches, (0, 0, 1, 0))
        offsets = self.positions + F.pad(self.class_token[0], (0, 0, 0, patches.shape[1]))
        if cameras is not None and self.cameras is not None:
            if cameras.shape != video.shape[:1]:
                raise ValueError(
                    f"cameras needs one index per clip, {video.shape[0]}; got shape {tuple(cameras.shape)}"
                )
            known = (cameras >= 0) & (cameras < self.config.cameras)
            offsets = offsets + torch.where(known[:, None], self.cameras(torch.where(known, cameras, 0)), 0)[:, None]
        if distinct is None:
            tokens = (tokens.unflatten(0, video.shape[:2]) + offsets[:, None]).flatten(0, 1)
        else:
            tokens = tokens + offsets.expand(video.shape[0], -1, -1).index_select(0, distinct // video.shape[1])
        tokens = self.norm_pre(tokens)
        return self.blocks(tokens, checkpointing=True) if self.grad_checkpointing else self.blocks(tokens)

    def _frame_features(self, tokens: Tensor, video: Tensor, distinct: Tensor | None = None) -> Tensor:
        return repeated(self.norm(self.head(tokens)), video, distinct)

    def _features(
        self, video: Tensor, cameras: Tensor | None, erased: Tensor | None, distinct: Tensor | None
    ) -> Tensor:
        tokens = self._tokens(self._patches(video, distinct), video, cameras, distinct)
        return self.pool(self._frame_features(tokens, video, distinct))

    def _explain(self, video: Tensor, cameras: Tensor | None) -> Explanation:
        if isinstance(self.embed, CAPEmbed):
            window = self.config.window
            patches, order, _ = self.embed.partition(video, (self.mean, self.std))
            part = order.argsort(-1) // (window * window // self.parts)
            shape = (*video.shape[:2], 1, self.grid[0] * window, self.grid[1] * window)
            partition = Windows(patch_height=1, patch_width=1, height=window, width=window).frames(
                part[..., None], shape
            )[:, :, 0]
        else:
            patches, partition = self.embed(video, (self.mean, self.std)), None
        tokens = self._tokens(patches.flatten(0, 1), video, cameras)
        attention = self.head.attention(tokens).sum(1).view(*video.shape[:2], *self.grid, self.parts).sum(-1)
        return Explanation(self.pool.frame_weights(self._frame_features(tokens, video)), attention, partition)

    def criterion(self, identities: int) -> nn.Module:
        return ReIDLoss(sum(self.config.stripes), self.positions.shape[-1], identities)

    def new_modules(self) -> list[nn.Module]:
        return [] if self.cameras is None else [self.cameras]

    @property
    def feature_width(self) -> int:
        return sum(self.config.stripes) * self.positions.shape[-1]

    def _fold(self, dtype: torch.dtype, int8: bool) -> None:
        if isinstance(self.embed, CAPEmbed | UnsortedEmbed):
            self.embed = self.embed.freeze((self.mean, self.std))
        if int8:
            self.blocks.use_int8()
