"""preflight init: write a starter config."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from preflight._errors import ConfigError
from preflight._words import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--images", metavar="DIR", type=Path, required=True, help="a folder of images")
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, default=Path("preflight.yaml"), help="default: preflight.yaml"
    )


def carry_out(options: argparse.Namespace) -> int:
    from preflight._config.starter import for_images

    output: Path = options.output.expanduser()
    text = for_images(options.images.expanduser(), output.absolute().parent)
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise ConfigError(f"{output} exists, and is left as it is. Choose another name with --output.") from None
    except OSError as error:
        raise ConfigError(f"{output}: cannot write there ({error.strerror})") from None
    print(printable(f"Wrote {output}. Next: preflight run {shlex.quote(str(output))}"))
    return 0
