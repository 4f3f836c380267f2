"""Small pipelines for the example configs. Each but `Shapes` has one of the faults that people keep meeting."""

import cv2
import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

RARE = (412, 1777, 2903)


def drawing(index: int) -> np.ndarray:
    """A circle, a square or a line, as OpenCV holds images: uint8, with the channels last."""
    random = np.random.default_rng(index)
    image = random.integers(0, 60, (32, 32, 3), dtype=np.uint8)
    (x, y), colour = random.integers(8, 24, 2).tolist(), random.integers(120, 256, 3).tolist()
    if index % 3 == 0:
        return cv2.circle(image, (x, y), 6, colour, -1)
    draw = cv2.rectangle if index % 3 == 1 else cv2.line
    return draw(image, (x - 6, y - 6), (x + 6, y + 6), colour, 2)


class Shapes(Dataset):
    def __init__(self, count: int = 3000, first: int = 0) -> None:
        self.count, self.first = count, first

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict:
        image = torch.from_numpy(drawing(self.first + index)).permute(2, 0, 1)
        return {"image": image / 255, "label": torch.tensor((self.first + index) % 3)}


class FloatLabels(Shapes):
    def __getitem__(self, index: int) -> dict:
        sample = super().__getitem__(index)
        return sample | {"label": sample["label"].double()} if index in RARE else sample


class WideMasks(Shapes):
    def __getitem__(self, index: int) -> dict:
        image = super().__getitem__(index)["image"]
        mask = (image.amax(0) > 0.4).float()
        return {"image": image, "mask": nn.functional.pad(mask, (0, 1)) if index in RARE else mask}


class UnsignedLabels(Shapes):
    def __getitem__(self, index: int) -> dict:
        sample = super().__getitem__(index)
        return sample | {"label": sample["label"].to(torch.uint16 if index in RARE else torch.int16)}


class RawBytes(Shapes):
    def __getitem__(self, index: int) -> dict:
        return {"image": torch.from_numpy(drawing(index)).permute(2, 0, 1), "label": index % 3}


class GrowingSlices(Dataset):
    def __init__(self, count: int = 500) -> None:
        self.rows = torch.randn(count, 8)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.rows[:index]


class Classifier(nn.Module):
    def __init__(self, classes: int = 3) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, stride=2)
        self.head = nn.Linear(8, classes)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.head(self.conv(image).relu().mean((2, 3)))


def scripted_classifier() -> nn.Module:
    return torch.jit.script(Classifier())
