"""Patch embeddings that turn clips (B, T, 3, H, W) into tokens (B, T, N, C)."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from apmg_fast.ops import cap
from apmg_fast.ops.arguments import compute_dtype
from apmg_fast.ops.windows import Windows
from apmg_fast.reference import cap as reference


def _resize_kernel(kernel: Tensor, height: int, width: int) -> Tensor:
    """A patch kernel for another patch size, with the same response to the same picture stretched."""
    return F.adaptive_avg_pool2d(kernel, (height, width)) * (kernel[0, 0].numel() / (height * width))


class _TwoLevelEmbed(nn.Module):
    """A stem on `patch` x `patch` pixels, and a merge that makes `parts` tokens of each window."""

    def __init__(self, width: int, patch: int, window: int, parts: int, backend: str) -> None:
        super().__init__()
        if parts < 1 or window * window % parts:
            raise ValueError(f"parts must divide the {window * window} patches of a window, got {parts}")
        self.patch, self.window, self.parts, self.backend = patch, window, parts, backend
        self.slots = window * window // parts
        self.patch_weight = nn.Parameter(nn.init.orthogonal_(torch.empty(width, 3, patch, patch)))
        self.patch_bias = nn.Parameter(torch.zeros(width))
        self.merge_weight = self._new_merge()
        self.merge_bias = nn.Parameter(torch.zeros(width))

    def _new_merge(self) -> nn.Parameter:
        width = self.patch_weight.shape[0]
        return nn.Parameter(torch.randn(width, self.slots, width) * (self.slots * width) ** -0.5)

    def _sub_patches(self, kernel: Tensor, rows: int) -> Tensor:
        """`kernel`, resized to `rows` x `window` patches, as merge weights (C, rows * window, C)."""
        resized = _resize_kernel(kernel, rows * self.patch, self.window * self.patch)
        pixels = Windows(self.patch, self.patch, rows, self.window, 1, 1).patches(resized[:, None])[:, 0, 0]
        return pixels @ torch.linalg.pinv(self.patch_weight.flatten(1))

    def _raster_start(self, kernel: Tensor) -> Tensor:
        sub_patches = self._sub_patches(kernel, math.ceil(self.slots / self.window))
        return sub_patches[:, : self.slots] * (sub_patches.shape[1] / self.slots)


class CAPEmbed(_TwoLevelEmbed):
    """Correlation-adaptive partitioning; see `ops.cap_embed`.

    `raster_path` adds a second merge of the unsorted patches, which keeps the layout that a pretrained
    transformer relies on. Without it the module is the paper's.
    """

    def __init__(
        self,
        width: int,
        *,
        patch: int = 4,
        window: int = 4,
        parts: int = 2,
        reduction: int = 4,
        raster_path: bool = True,
        compare_to: str = "mean",
        score_grad: str = "softsort",
        temperature: float = 0.25,
        backend: str = "auto",
    ) -> None:
        super().__init__(width, patch, window, parts, backend)
        if not 1 <= reduction <= width:
            raise ValueError(f"reduction must be between 1 and the width, {width}; got {reduction}")
        self.compare_to, self.score_grad, self.temperature = compare_to, score_grad, temperature
        # Without a gradient they must not count as trainable: DDP would wait for them.
        learned = score_grad != "none"
        self.score_x = nn.Parameter(torch.randn(width // reduction, width) * width**-0.5, learned)
        self.score_y = nn.Parameter(torch.randn(width // reduction, width) * width**-0.5, learned)
        self.raster_weight = self._new_merge() if raster_path else None

    @torch.no_grad()
    def start_from(self, projection: nn.Conv2d) -> None:
        """Start near a pretrained ViT's patch projection, such as timm's `patch_embed.proj`."""
        if self.raster_weight is None:
            # A slot may hold any patch, so all get the kernel's mean over its sub-patches.
            mean = self._sub_patches(projection.weight, self.window).mean(1, keepdim=True)
            self.merge_weight.copy_(mean * self.parts)
        else:
            self.raster_weight.copy_(self._raster_start(projection.weight))
            self.merge_weight.zero_()
        if projection.bias is not None:
            self.merge_bias.copy_(projection.bias)

    def _weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.patch_weight, self.patch_bias, self.score_x, self.score_y, self.merge_weight, self.merge_bias

    def partition(self, video: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Tokens, with the order and scores of each window's patches."""
        return cap.cap_embed(
            video,
            *self._weights(),
            window=self.window,
            raster_weight=self.raster_weight,
            compare_to=self.compare_to,
            score_grad=self.score_grad,
            temperature=self.temperature,
            return_partition=True,
            backend=self.backend,
        )

    def forward(self, video: Tensor) -> Tensor:
        return self.partition(video)[0]

    @torch.no_grad()
    def freeze(self) -> FrozenCAPEmbed:
        """An inference copy with the folds done. It does not follow later changes to this module."""
        return FrozenCAPEmbed(self, cap.fold(*self._weights(), self.raster_weight))


class FrozenCAPEmbed(nn.Module):
    """What `CAPEmbed.freeze` returns."""

    def __init__(self, source: CAPEmbed, folded: cap.FoldedCAP) -> None:
        super().__init__()
        self.patch, self.window, self.parts = source.patch, source.window, source.parts
        self.scoring = cap.Scoring(source.compare_to, "none", source.temperature)
        self.backend = "torch" if source.backend == "reference" else source.backend
        self.folded = nn.ParameterList(
            nn.Parameter(tensor.to(source.patch_weight.dtype).contiguous(), requires_grad=False)
            for affine in folded
            for tensor in affine
        )

    def partition(self, video: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cap.require_video(video, 3, self.patch, self.window)
        dtype = compute_dtype(video=video, weights=self.folded[0])
        folded = cap.FoldedCAP(*[cap.Affine(self.folded[i], self.folded[i + 1]) for i in (0, 2, 4)])
        return cap.embed_folded(video, folded, dtype, self.window, self.scoring, self.backend)

    def forward(self, video: Tensor) -> Tensor:
        return self.partition(video)[0]


class UnsortedEmbed(_TwoLevelEmbed):
    """CAP's stem and merge with no partition: Table 2, setting 4."""

    def __init__(self, width: int, *, patch: int = 4, window: int = 4, parts: int = 2, backend: str = "auto") -> None:
        super().__init__(width, patch, window, parts, backend)

    @torch.no_grad()
    def start_from(self, projection: nn.Conv2d) -> None:
        self.merge_weight.copy_(self._raster_start(projection.weight))
        if projection.bias is not None:
            self.merge_bias.copy_(projection.bias)

    def forward(self, video: Tensor) -> Tensor:
        cap.require_video(video, 3, self.patch, self.window)
        if self.backend == "reference":
            patches = reference.window_patches(video, self.patch_weight, self.patch_bias, self.window)
            return reference.merge(patches, self.merge_weight, self.merge_bias)
        pixels = Windows(self.patch, self.patch, self.window, self.window, self.slots, 1).patches(video)
        weight, bias = cap.fold_merge(self.patch_weight, self.patch_bias, [self.merge_weight], self.merge_bias)
        return reference.merge(pixels, weight[:, 0].to(video.dtype), bias.to(video.dtype))
