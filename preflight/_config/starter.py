"""The text of starter configs."""

from __future__ import annotations

from pathlib import Path

import yaml

from preflight._errors import ConfigError
from preflight._images import EXTENSIONS, list_images

LOADER = """
loader:
  batch_size: 32
  num_workers: 2
  shuffle: true
"""


def for_images(folder: Path, config_folder: Path) -> str:
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder")
    samples, classes = list_images(folder)
    if not samples:
        raise ConfigError(f"{folder} holds no images ({', '.join(EXTENSIONS)})")
    return f"""\
dataset:
  _target_: preflight.datasets.ImageFolder
  root: {quoted(path_from(config_folder, folder))}
  size: 224  # each image is resized to this; null keeps the sizes, and reports those that differ
  mode: rgb  # rgb | gray | unchanged, which reports the images whose channels or bit depth differ
{LOADER}
# To check a model on these images too:
# model: {{_target_: torchvision.models.resnet18, num_classes: {max(2, len(classes))}}}
# loss: {{_target_: torch.nn.CrossEntropyLoss}}
# optimizer: {{_target_: torch.optim.AdamW, lr: 1e-3}}
"""


def path_from(folder: Path, path: Path) -> str:
    folder, path = folder.resolve(), path.resolve()
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)


def quoted(text: str) -> str:
    """As a YAML value that OmegaConf will not take for a reference."""
    return str(yaml.safe_dump(text.replace("${", "\\${"), default_style='"', allow_unicode=True, width=2**20)).strip()
