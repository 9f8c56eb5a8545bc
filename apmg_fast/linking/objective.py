"""Learn from tracks: each is one person, and so, for an epoch, is each group of them."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from apmg_fast import ranks
from apmg_fast.data.batches.sampling import IdentitySampler, Sampler
from apmg_fast.data.content import Contents
from apmg_fast.data.provenance import provenance
from apmg_fast.data.together import COLUMNS, Appearances
from apmg_fast.linking.grouping import group
from apmg_fast.metrics.centring import centred
from apmg_fast.metrics.ranking import encode
from apmg_fast.models.base import VideoModel
from apmg_fast.retrieval.evaluation import embed_tracklets
from apmg_fast.training.loop import Run
from apmg_fast.training.splits import Splits

_TEMPERATURE, _MOMENTUM = 0.07, 0.8
_DOUBT = 0.4  # taken off the similarity of a rival who may be the same person, where others are known not to be
_LEFT_OUT = -1e4  # a logit that counts for nothing, and leaves the loss finite when all are


def unlabelled(contents: Contents) -> Splits:
    """Each distinct tracklet as an identity of its own, named and ordered by its content: no label or name is seen."""
    by_key = {content.key: tracklet for tracklet, content in contents.items()}
    own = {dataclasses.replace(by_key[key], identity=key): contents[by_key[key]] for key in sorted(by_key)}
    return Splits(list(own), None, None, own)


class TrackLoss(nn.Module):
    """Each clip picks its own tracklet from among its camera's, and the rest of its group from among all.

    `memory` has a unit vector for each tracklet, a moving average of its clips'. Labels are its rows.
    `apart` (pairs, 2) were on screen together.
    """

    memory: Tensor
    groups: Tensor
    cameras: Tensor
    apart: Tensor

    def __init__(self, cameras: Tensor, apart: Tensor, width: int) -> None:
        super().__init__()
        self.register_buffer("memory", torch.zeros(len(cameras), width))
        self.register_buffer("groups", torch.arange(len(cameras)))
        self.register_buffer("cameras", cameras, persistent=False)
        places = torch.cat([apart, apart.flip(1), torch.tensor([[len(cameras), 0]])]) @ torch.tensor([len(cameras), 1])
        self.register_buffer("apart", places.sort().values, persistent=False)  # in an N x N table, and one past it

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            features = F.normalize(features.flatten(1))
            features = F.normalize(features - features.mean(0))
            logits = features @ self.memory.clone().T / _TEMPERATURE  # the backward pass needs it as it is now
            rows = torch.arange(len(self.memory), device=labels.device)
            itself, places = labels[:, None] == rows, labels[:, None] * len(rows) + rows
            apart = self.apart[torch.searchsorted(self.apart, places)] == places
            grouped = self.groups[labels, None] == self.groups
            elsewhere = self.cameras[labels, None] != self.cameras
            as_rivals = logits - _DOUBT / _TEMPERATURE * (apart.any(1, keepdim=True) & ~apart & ~elsewhere)

            def loss(wanted: Tensor, ignored: Tensor) -> Tensor:
                rivals = as_rivals.masked_fill(ignored, _LEFT_OUT).logsumexp(1, keepdim=True)
                return ((F.softplus(rivals - logits) * wanted).sum(1) / wanted.sum(1).clamp(min=1)).mean()

            with torch.no_grad():
                seen = F.normalize((labels[:, None] == labels).float() @ features)
                self.memory[labels] = F.normalize(seen.lerp(self.memory[labels], _MOMENTUM))
            return loss(itself, grouped | elsewhere) + loss(grouped & ~itself, grouped)


class TrackRun(Run):
    """Its splits are `unlabelled`."""

    camera_embeddings = False  # tomorrow's footage would get the neutral one, which had then never been trained

    def _sampler(self) -> Sampler:
        training, tracklets = self.job.training, self.splits.train
        size = min(training.identities_per_batch, max(1, len(tracklets) // ranks.count()) * ranks.count())
        return IdentitySampler(tracklets, size, training.clips_per_identity, training.frames, training.seed)

    def _criterion(self, model: VideoModel) -> nn.Module:
        tracklets = self.splits.train
        self.cameras = encode([tracklet.camera for tracklet in tracklets], [])[0]
        origins = list(map(provenance, tracklets))
        self.apart = Appearances(*([origin.get(name) for origin in origins] for name in COLUMNS)).pairs()
        self.loss = TrackLoss(torch.from_numpy(self.cameras), torch.from_numpy(self.apart), model.feature_width)
        return self.loss

    def _begin_epoch(self) -> None:
        tracklets, loss = self.splits.train, self.loss
        if not self.progress.step:
            embedder = self._embedder(self.learner.objective.model)
            vectors = embed_tracklets(embedder, tracklets, [None] * len(tracklets), progress=True)
            loss.memory.copy_(torch.from_numpy(centred(vectors - vectors.mean(0), self.cameras)))
        if ranks.is_first():
            people = group(loss.memory.cpu().numpy(), self.cameras, self.apart, to_learn_from=True).people
            loss.groups.copy_(torch.from_numpy(people))
        ranks.copy_from_first([loss.groups])
