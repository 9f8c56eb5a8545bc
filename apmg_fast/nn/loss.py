"""Identity and triplet losses, with the batch-norm neck and classifiers that only training needs."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def batch_hard_triplet(features: Tensor, labels: Tensor, margin: float | None) -> Tensor:
    """Each anchor against its farthest positive and nearest negative: (B, G, C) -> (G,).

    `margin=None` is the soft margin.
    """
    groups = features.transpose(0, 1)
    # The matrix-product form of the distance cancels badly between near-identical clips.
    distances = torch.cdist(groups, groups, compute_mode="donot_use_mm_for_euclid_dist")
    same = labels[:, None] == labels[None, :]
    gap = distances.masked_fill(~same, 0).amax(-1) - distances.masked_fill(same, torch.inf).amin(-1)
    return (F.softplus(gap) if margin is None else F.relu(gap + margin)).mean(-1)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Unsmoothed cross-entropy for each token: (B, G, identities) -> (G,)."""
    targets = labels[:, None].expand(logits.shape[:2])
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view_as(targets).mean(0)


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
            losses = _cross_entropy(torch.einsum("bgc,gic->bgi", normalised, self.classifiers), labels)
            if self.triplet:
                losses = losses + batch_hard_triplet(features, labels, self.margin)
            return losses[0] + self.local_weight * losses[1:].sum()
