"""preflight show: read one sample in this process, where a debugger works."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from preflight._cli import target
from preflight._core import debug
from preflight._core.errors import ConfigError
from preflight._report.files import require_writable
from preflight._system.opencv import OpenCvMissing, opencv

_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    target.add_arguments(parser)
    parser.add_argument("index", metavar="INDEX", type=index, help="the sample's index, or its position in a stream")
    help_text = "key.path=value to replace a value of the config, or the script's own arguments, after --"
    parser.add_argument("overrides", metavar="ARGS", nargs="*", help=help_text)
    parser.add_argument("--split", type=split, default="train", help="train, the default, or val")
    parser.add_argument("--worker", metavar="ID", type=int, help="read as this worker of the loader does")
    parser.add_argument("--image", metavar="FILE", type=Path, help="save the sample's images as one picture")
    debug.add_flag(parser)


def run(options: argparse.Namespace) -> int:
    image = options.image and options.image.expanduser().absolute()
    if image:
        require_writable(image, "--image")
        if image.suffix.lower() not in _PICTURES:
            raise ConfigError(f"--image {options.image}: the name must end in one of {', '.join(_PICTURES)}")
        try:
            opencv("--image")
        except OpenCvMissing as error:
            raise ConfigError(str(error)) from None
    config = target.load(options)
    if config.script:
        from preflight._cli.script_view import show_in_a_script

        return show_in_a_script(config, options, image)
    if options.split not in ("train", "val"):
        raise ConfigError(f"--split {options.split}: a config has only train and val")

    from preflight._cli.sample_view import show_sample

    return 0 if show_sample(config, options.split, options.index, image, options.worker) else 1


def split(text: str) -> str:
    if not re.fullmatch(r"(train|val)(-\d+)?", text.lower()):
        raise argparse.ArgumentTypeError(f"invalid choice: {text!r} (choose from train, val)")
    return text.lower()


def index(text: str) -> int:
    """Parse an index, with the commas that reports print in large numbers."""
    return int(text.replace(",", ""))
