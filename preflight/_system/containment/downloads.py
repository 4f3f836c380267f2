"""Publish each download to its cache as soon as it is whole, so that no later run fetches it again."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from preflight._system.containment import stand_ins
from preflight._system.containment.client import Keeper


def install(keeper: Keeper, changes: dict[str, str], refresh: Callable[[], None]) -> None:
    """`refresh` is called when the real files have changed."""

    def publish(place: str) -> None:
        keeper.ask("publish_download", changes, place)
        refresh()

    def from_the_hub(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return real(*args, **kwargs)
        finally:  # that a file does not exist is noted in the cache too
            publish(os.path.realpath(kwargs.get("cache_dir") or sys.modules["huggingface_hub.constants"].HF_HUB_CACHE))

    def by_torch(real: Any, /, url: str, dst: str, *args: Any, **kwargs: Any) -> None:
        real(url, dst, *args, **kwargs)
        publish(os.path.realpath(os.path.expanduser(dst)))

    def by_datasets(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        path = real(*args, **kwargs)
        for file in (path, f"{path}.json"):
            publish(os.path.realpath(file))
        return path

    stand_ins.wrap_on_import("huggingface_hub.file_download", {"hf_hub_download": from_the_hub})
    stand_ins.wrap_on_import("torch.hub", {"download_url_to_file": by_torch})
    stand_ins.wrap_on_import("datasets.utils.file_utils", {"get_from_cache": by_datasets})
