"""Patch embeddings that turn clips (B, T, 3, H, W) into tokens (B, T, N, C).

Clips are normalised floats, or uint8 with `normalisation=(mean, std)`.
"""

from __future__ import annotations

import copy
import math
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from apmg_fast.ops import cap, folding
from apmg_fast.ops.arguments import compute_dtype, require_choice, without_autocast
from apmg_fast.ops.backends import BACKENDS
from apmg_fast.ops.folding import Affine
from apmg_fast.ops.pixels import Normalisation, Statistics, normalisation_of, normalise
from apmg_fast.ops.windows import Windows
from apmg_fast.reference import cap as reference


def _stretching(size: int, to: int) -> Tensor:
    """The matrix (size, to) that resizes a line of pixels. At a whole ratio it repeats or averages them."""
    smooth = max(size, to) % min(size, to) != 0
    pixels = torch.eye(size)[None, None]
    return F.interpolate(pixels, (size, to), mode="bicubic" if smooth else "area", antialias=smooth)[0, 0]


def _resize_kernel(kernel: Tensor, height: int, width: int) -> Tensor:
    """A patch kernel for another patch size, with the same response to the same picture stretched."""
    return _stretching(height, kernel.shape[2]).to(kernel) @ kernel @ _stretching(width, kernel.shape[3]).to(kernel).T


class _Folds(nn.Module):
    """Folded weights for one kind of clip. They are no part of a `state_dict`."""

    def __init__(self, normalisation: Normalisation | None, folds: list[Affine]) -> None:
        super().__init__()
        self.normalisation, self.count = normalisation, len(folds)
        for index, (weight, bias) in enumerate(folds):
            self.register_buffer(f"weight{index}", weight.contiguous(), persistent=False)
            self.register_buffer(f"bias{index}", bias.contiguous(), persistent=False)

    def forward(self) -> list[Affine]:
        return [Affine(getattr(self, f"weight{i}"), getattr(self, f"bias{i}")) for i in range(self.count)]


def _fold_again(module: Any, _: Any) -> None:
    module._keep_folds([kept.normalisation for kept in module.frozen])


class _TwoLevelEmbed(nn.Module):
    """A stem on `patch` x `patch` pixels, and a merge that makes `parts` tokens of each window."""

    def __init__(self, width: int, patch: int, window: int, parts: int, backend: str) -> None:
        super().__init__()
        require_choice("backend", backend, BACKENDS)
        if parts < 1 or window * window % parts:
            raise ValueError(f"parts must divide the {window * window} patches of a window, got {parts}")
        self.patch, self.window, self.parts, self.backend = patch, window, parts, backend
        self.slots = window * window // parts
        self.patch_weight = nn.Parameter(nn.init.orthogonal_(torch.empty(width, 3, patch, patch)))
        self.patch_bias = nn.Parameter(torch.zeros(width))
        self.merge_weight = self._new_merge()
        self.merge_bias = nn.Parameter(torch.zeros(width))
        self.frozen: Any = nn.ModuleList()
        self.register_load_state_dict_post_hook(_fold_again)

    def _new_merge(self) -> nn.Parameter:
        width = self.patch_weight.shape[0]
        return nn.Parameter(torch.randn(width, self.slots, width) * (self.slots * width) ** -0.5)

    def _sub_patches(self, kernel: Tensor, rows: int) -> Tensor:
        """`kernel`, resized to `rows` x `window` patches, as merge weights (C, rows * window, C)."""
        resized = _resize_kernel(kernel, rows * self.patch, self.window * self.patch)
        pixels = Windows(self.patch, self.patch, height=rows, width=self.window).patches(resized[:, None])[:, 0, 0]
        return pixels @ torch.linalg.pinv(self.patch_weight.flatten(1))

    def _raster_start(self, kernel: Tensor) -> Tensor:
        sub_patches = self._sub_patches(kernel, math.ceil(self.slots / self.window))
        return sub_patches[:, : self.slots] * (sub_patches.shape[1] / self.slots)

    def _fold(self, stem: Tensor, dtype: torch.dtype) -> list[Affine]:
        return [folding.fold_merge(stem, [self.merge_weight], self.merge_bias, dtype)]

    def _folds(self, normalisation: Normalisation | None, dtype: torch.dtype) -> list[Affine]:
        for kept in self.frozen:
            if kept.normalisation == normalisation:
                return kept()
        return self._fold(folding.fold_stem(self.patch_weight, self.patch_bias, normalisation), dtype)

    @torch.no_grad()
    def _keep_folds(self, kinds: list[Normalisation | None]) -> None:
        self.frozen = nn.ModuleList()
        with without_autocast(self.patch_weight):
            self.frozen.extend([_Folds(kind, self._folds(kind, self.patch_weight.dtype)) for kind in kinds])

    def freeze(self, normalisation: Statistics | None = None) -> Self:
        """An inference copy with the folds done, for uint8 clips too if their `normalisation` is given.

        It has the same `state_dict`, and does not follow later changes to this module.
        """
        frozen = copy.deepcopy(self).requires_grad_(False)
        if self.backend != "reference":
            pixels = [] if normalisation is None else [Normalisation(*map(tuple, normalisation))]
            frozen._keep_folds([None, *pixels])
        return frozen

    def _checked_dtype(self, video: Tensor) -> torch.dtype:
        cap.require_video(video, 3, self.patch, self.window)
        return compute_dtype(video=video, patch_weight=self.patch_weight)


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

    def _fold(self, stem: Tensor, dtype: torch.dtype) -> list[Affine]:
        paths = [self.merge_weight] if self.raster_weight is None else [self.merge_weight, self.raster_weight]
        scores = folding.fold_scoring(stem, self.score_x, self.score_y)
        return [scores, folding.fold_merge(stem, paths, self.merge_bias, dtype)]

    def partition(self, video: Tensor, normalisation: Statistics | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Tokens, with the order and scores of each window's patches."""
        if len(self.frozen):
            dtype, scoring = self._checked_dtype(video), cap.Scoring(self.compare_to, "none", self.temperature)
            with without_autocast(video):
                scores, merge = self._folds(normalisation_of(video, normalisation), dtype)
                return cap.embed_folded(video, scores, merge, dtype, self.window, scoring, self.backend)
        return cap.cap_embed(
            video, self.patch_weight, self.patch_bias, self.score_x, self.score_y, self.merge_weight, self.merge_bias,
            window=self.window, raster_weight=self.raster_weight, compare_to=self.compare_to,
            score_grad=self.score_grad, temperature=self.temperature, normalisation=normalisation,
            return_partition=True, backend=self.backend,
        )  # fmt: skip

    def forward(self, video: Tensor, normalisation: Statistics | None = None) -> Tensor:
        return self.partition(video, normalisation)[0]


class UnsortedEmbed(_TwoLevelEmbed):
    """CAP's stem and merge with no partition: Table 2, setting 4. It needs no kernel, so all fast backends agree."""

    def __init__(self, width: int, *, patch: int = 4, window: int = 4, parts: int = 2, backend: str = "auto") -> None:
        super().__init__(width, patch, window, parts, backend)

    @torch.no_grad()
    def start_from(self, projection: nn.Conv2d) -> None:
        self.merge_weight.copy_(self._raster_start(projection.weight))
        if projection.bias is not None:
            self.merge_bias.copy_(projection.bias)

    def forward(self, video: Tensor, normalisation: Statistics | None = None) -> Tensor:
        dtype = self._checked_dtype(video)
        if self.backend == "reference":
            video = normalise(video, normalisation, self.patch_weight.dtype)
            patches = reference.window_patches(video, self.patch_weight, self.patch_bias, self.window)
            return reference.merge(patches, self.merge_weight, self.merge_bias)
        with without_autocast(video):
            (merge,) = self._folds(normalisation_of(video, normalisation), dtype)
            frames, windows = folding.raw_frames(video, self.patch, self.window, self.slots, paths=1)
            return folding.merge(windows.cut(frames, dtype).unflatten(3, (-1, 1, self.slots)), merge)
