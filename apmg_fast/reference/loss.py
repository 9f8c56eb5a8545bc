"""The training losses: APMG Eq. 17 and FSE + MI-TWA Eq. 6-8."""

from __future__ import annotations

import torch
from torch import Tensor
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


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Unsmoothed cross-entropy for each token: (B, G, identities) -> (G,)."""
    targets = labels[:, None].expand(logits.shape[:2])
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view_as(targets).mean(0)


def combine(losses: Tensor, local_weight: float) -> Tensor:
    """Eq. 17: the global token's loss plus `local_weight` times each local token's."""
    return losses[0] + local_weight * losses[1:].sum()
