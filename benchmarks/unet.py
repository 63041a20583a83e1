"""A U-Net, for the deploy benchmark and tests."""

from itertools import pairwise

import torch
from torch import Tensor, nn


def block(channels: int, width: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, width, 3, padding=1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
        nn.Conv2d(width, width, 3, padding=1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
    )


class UNet(nn.Module):
    def __init__(self, width: int = 16, levels: int = 5) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(levels)]
        self.downs = nn.ModuleList(block(a, b) for a, b in pairwise([3, *widths]))
        rising = list(pairwise(widths[::-1]))
        self.ups = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, stride=2) for a, b in rising)
        self.merges = nn.ModuleList(block(a, b) for a, b in rising)
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for down in self.downs:
            skips.append(down(nn.functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for up, merge in zip(self.ups, self.merges, strict=True):
            x, skip = up(x), skips.pop()
            if x.shape != skip.shape:
                x = nn.functional.pad(x, (0, skip.shape[3] % 2, 0, skip.shape[2] % 2))
            x = merge(torch.cat((skip, x), 1))
        logits: Tensor = self.head(x)
        return logits
