"""Identity and triplet losses, with the batch-norm neck and classifiers that only training needs."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from apmg_fast.reference.loss import batch_hard_triplet, combine, cross_entropy


class ReIDLoss(nn.Module):
    """APMG's Eq. 17 on features (B, tokens, width), of which token 0 is the global one.

    Each token has its own neck and classifier. The triplet loss sees the features before the neck;
    `margin=None` is the soft margin.
    """

    def __init__(
        self,
        tokens: int,
        width: int,
        identities: int,
        *,
        local_weight: float = 1 / 8,
        margin: float | None = None,
        triplet: bool = True,
    ) -> None:
        super().__init__()
        self.local_weight, self.margin, self.triplet = local_weight, margin, triplet
        self.neck = nn.BatchNorm1d(tokens * width)
        self.neck.bias.requires_grad_(False)
        self.classifiers = nn.Parameter(torch.randn(tokens, identities, width) * 0.001)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            features = features.to(self.classifiers.dtype)
            normalised = self.neck(features.flatten(1)).view_as(features)
            losses = cross_entropy(torch.einsum("bgc,gic->bgi", normalised, self.classifiers), labels)
            if self.triplet:
                losses = losses + batch_hard_triplet(features, labels, self.margin)
            return combine(losses, self.local_weight)
