"""Put CAP, the multi-granularity head and temporal pooling into your own timm model and loop.

It runs in seconds on made-up clips. For real use, pass pretrained=True and bring your own loader.
"""

import copy

import timm
import torch

from apmg_fast.nn import CAPEmbed, MultiGranularityHead, ReIDLoss, TemporalCosinePool


class MyVideoModel(torch.nn.Module):
    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        vit = timm.create_model("vit_tiny_patch16_224", pretrained=False, depth=3)
        rows, columns = height // 16, width // 16  # a window is 16 x 16 pixels and makes two tokens
        self.embed = CAPEmbed(vit.embed_dim)
        self.embed.start_from(vit.patch_embed.proj)
        self.class_token, self.blocks, self.norm = vit.cls_token, vit.blocks[:-1], vit.norm
        self.positions = torch.nn.Parameter(0.02 * torch.randn(1, 1 + rows * columns * 2, vit.embed_dim))
        self.head = MultiGranularityHead([copy.deepcopy(vit.blocks[-1]) for _ in range(3)], rows, stripes=(1, 2, 4))
        self.pool = TemporalCosinePool()

    def forward(self, video: torch.Tensor) -> torch.Tensor:
        """(B, T, 3, H, W) -> (B, 7, C)"""
        tokens = self.embed(video).flatten(0, 1)
        tokens = torch.cat([self.class_token.expand(tokens.shape[0], -1, -1), tokens], dim=1) + self.positions
        frames = self.norm(self.head(self.blocks(tokens)))
        return self.pool(frames.unflatten(0, video.shape[:2]))


def main() -> list[float]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, criterion = MyVideoModel(64, 32).to(device), ReIDLoss(tokens=7, width=192, identities=4).to(device)
    optimizer = torch.optim.AdamW([*model.parameters(), *criterion.parameters()], lr=1e-3)
    people, labels = torch.randn(4, 1, 3, 64, 32, device=device), torch.arange(8, device=device) // 2
    losses = []
    for _ in range(12):
        video = people[labels] + torch.randn(8, 3, 3, 64, 32, device=device)
        loss = criterion(model(video), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")
    return losses


if __name__ == "__main__":
    main()
