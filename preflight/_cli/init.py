"""preflight init: write a starter config."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from preflight._core.errors import ConfigError
from preflight._core.words import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("file", metavar="FILE.py", type=Path, nargs="?", help="it is read, not run")
    source.add_argument("--images", metavar="DIR", type=Path, help="a folder of images")
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, default=Path("preflight.yaml"), help="default: preflight.yaml"
    )


def run(options: argparse.Namespace) -> int:
    from preflight._sources.config.discover import discover
    from preflight._sources.config.starter import for_file, for_images

    output: Path = options.output.expanduser()
    line = None
    if options.images:
        text = for_images(options.images.expanduser(), output.absolute().parent)
    else:
        discovery = discover(options.file.expanduser())
        text, line = for_file(options.file.expanduser(), output.absolute().parent, discovery), discovery.unguarded_line
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise ConfigError(f"{output} exists, and is left as it is. Choose another name with --output.") from None
    except OSError as error:
        raise ConfigError(f"{output}: cannot write there ({error.strerror})") from None
    first = "replace each ??? in it, then" if ": ???" in text else ""
    print(
        printable(" ".join(filter(None, [f"Wrote {output}. Next:", first, "preflight run", shlex.quote(str(output))])))
    )
    if line:
        advice = 'put that under `if __name__ == "__main__":`'
        print(printable(f"A run imports {options.file}, whose own work starts at line {line}: {advice}"))
    return 0
