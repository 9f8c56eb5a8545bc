"""What the usual code does, for the benchmarks to compare with. apmg_fast.reference has the papers' modules."""

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F
from torchvision import transforms

from apmg_fast.reference.granularity import stripe_sequences


class ClassTokenHead(torch.nn.Module):
    """The easy shortcut for the MG head: keys and values for all tokens, but only the class token's query."""

    def __init__(self, blocks, stripes=(1, 2, 4)):
        super().__init__()
        self.blocks, self.stripes = torch.nn.ModuleList(blocks), stripes

    def forward(self, tokens):
        results, width = [], tokens.shape[-1]
        for block, count in zip(self.blocks, self.stripes, strict=True):
            x, attention = stripe_sequences(tokens, count), block.attn
            normalised = block.norm1(x)
            weights, biases = (p.split([width, 2 * width]) for p in (attention.qkv.weight, attention.qkv.bias))
            query = F.linear(normalised[:, :1], weights[0], biases[0]).unflatten(2, (attention.num_heads, -1))
            key, value = (
                F.linear(normalised, weights[1], biases[1]).unflatten(2, (2, attention.num_heads, -1)).unbind(2)
            )
            attended = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (query, key, value)))
            x = x[:, :1] + attention.proj(attended.transpose(1, 2).flatten(2))
            results.append((x + block.mlp(block.norm2(x))).view(-1, count, width))
        return torch.cat(results, dim=1)


def per_frame_loader(clips, height, width):
    """Decode and augment one frame at a time, with Pillow and torchvision."""
    pipeline = transforms.Compose(
        [
            transforms.Resize((height, width)),
            transforms.RandomHorizontalFlip(),
            transforms.Pad(10),
            transforms.RandomCrop((height, width)),
            transforms.ToTensor(),
            transforms.Normalize([0.5] * 3, [0.5] * 3),
            transforms.RandomErasing(),
        ]
    )
    return torch.stack([torch.stack([pipeline(Image.open(path).convert("RGB")) for path in clip]) for clip in clips])


def dense_rerank(query, gallery, k1=20, k2=6, original_weight=0.3):
    """k-reciprocal re-ranking as its paper defines it, on full matrices and with a loop over items."""
    points = np.concatenate([query, gallery]).astype(np.float32)
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    distances = 1 - points @ points.T
    distances /= distances.max(1, keepdims=True)
    ranking = distances.argsort(1)

    def reciprocal(item, k):
        near = ranking[item, : k + 1]
        return near[(ranking[near, : k + 1] == item).any(1)]

    codes = np.zeros_like(distances)
    for item in range(len(points)):
        core = reciprocal(item, k1)
        groups = [reciprocal(other, round(k1 / 2)) for other in core]
        agreeing = [group for group in groups if 3 * len(np.intersect1d(group, core)) > 2 * len(group)]
        members = np.unique(np.concatenate([core, *agreeing]))
        weights = np.exp(-distances[item, members])
        codes[item, members] = weights / weights.sum()
    codes = np.stack([codes[near].mean(0) for near in ranking[:, :k2]])

    holders = [np.flatnonzero(column) for column in codes.T]
    shared = np.zeros((len(query), len(points)), np.float32)
    for item, row in enumerate(shared):
        for member in np.flatnonzero(codes[item]):
            row[holders[member]] += np.minimum(codes[item, member], codes[holders[member], member])
    result = (1 - original_weight) * (1 - shared / (2 - shared)) + original_weight * distances[: len(query)]
    return result[:, len(query) :]
