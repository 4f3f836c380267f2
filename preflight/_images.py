"""The image files under a folder, and their classes."""

from __future__ import annotations

import os
from pathlib import Path

EXTENSIONS = (".bmp", ".jpe", ".jpeg", ".jpg", ".jp2", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


def list_images(root: Path) -> tuple[list[tuple[str, int]], list[str]]:
    """Each file with its label, and the classes: the folders directly under `root`. Hidden files are left out."""
    found, visited = [], set()
    for folder, inner, names in os.walk(root, followlinks=True):
        visited.add(os.path.realpath(folder))
        linked_back = {name for name in inner if os.path.realpath(os.path.join(folder, name)) in visited}
        inner[:] = sorted(name for name in inner if not name.startswith(".") and name not in linked_back)
        kind = next(iter(Path(folder).relative_to(root).parts), "")
        images = (name for name in sorted(names) if name.lower().endswith(EXTENSIONS) and not name.startswith("."))
        found += [(os.path.join(folder, name), kind) for name in images]
    labels = {kind: label for label, kind in enumerate(sorted({kind for _, kind in found}))}
    return [(path, labels[kind]) for path, kind in found], list(labels)
