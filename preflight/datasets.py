"""A dataset for checking a folder of images without writing code."""

from __future__ import annotations

import os as _os
from collections import abc as _abc
from pathlib import Path as _Path

import cv2 as _cv2
import numpy as _np
import torch as _torch

from preflight import _images

__all__ = ["ImageFolder"]

_FLAGS = {"rgb": _cv2.IMREAD_COLOR, "gray": _cv2.IMREAD_GRAYSCALE, "unchanged": _cv2.IMREAD_UNCHANGED}


class ImageFolder(_torch.utils.data.Dataset):
    """The images under `root`, decoded by OpenCV, as (float32 tensor of channels, height and width in 0-1, label).

    Each folder directly under `root` is a class. `size` is a side, or a height and a width, or None to keep each
    image's own. `mode` is "rgb", "gray", or "unchanged" to keep its channels and bit depth, still dividing by 255.
    `transform` is applied to the tensor.
    """

    def __init__(
        self,
        root: str | _os.PathLike[str],
        size: int | _abc.Sequence[int] | None = 224,
        mode: str = "rgb",
        transform: _abc.Callable[[_torch.Tensor], _torch.Tensor] | None = None,
    ) -> None:
        folder = _Path(root).expanduser()
        if not folder.is_dir():
            raise FileNotFoundError(f"{folder.absolute()} is not a folder")
        self._mode = str(mode).lower()
        if self._mode not in _FLAGS:
            raise ValueError(f"mode is one of {', '.join(_FLAGS)}, not {mode!r}")
        sides = size if size is None or isinstance(size, _abc.Sequence) else (size, size)
        if sides is not None and (len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides)):
            raise ValueError(f"size is a side in pixels, or a height and a width, not {size!r}")
        self._sides, self._transform = sides, transform
        self.samples, self.classes = _images.list_images(folder)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[_torch.Tensor, int]:
        path, label = self.samples[index]
        # Unlike imread, imdecode refuses a JPEG file that is cut short, where imread fills the rest with gray.
        content = _np.frombuffer(_Path(path).read_bytes(), _np.uint8)
        image = _cv2.imdecode(content, _FLAGS[self._mode]) if content.size else None
        if image is None:
            raise OSError(f"'{path}' is damaged, cut short or not an image ({content.size:,} bytes)")
        if self._sides is not None:
            image = _cv2.resize(image, (self._sides[1], self._sides[0]), interpolation=_cv2.INTER_AREA)
        channels = _np.atleast_3d(image).transpose(2, 0, 1)
        if len(channels) >= 3:
            channels = channels[[2, 1, 0, 3][: len(channels)]]
        tensor = _torch.from_numpy(channels.astype(_np.float32, order="C")).div_(255)
        return tensor if self._transform is None else self._transform(tensor), label
