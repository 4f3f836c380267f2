"""`show` for a script: a fork is contained, so that this process can write the picture and remove the scratch space."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from preflight._core.errors import ConfigError
from preflight._core.words import printable
from preflight._session.scripted import launched, start_keeper
from preflight._sources.config.schema import Config
from preflight._system.containment.scratch import scratch_space


def show_in_a_script(config: Config, options: argparse.Namespace, image: Path | None) -> int:
    with scratch_space() as scratch:
        picture = Path(scratch, image.name) if image else None
        if not (pid := os.fork()):
            _show(config, options, scratch, picture)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if (refusal := Path(scratch, "refusal")).exists():
            raise ConfigError(refusal.read_text(errors="replace"))
        if image and picture and picture.exists():
            shutil.copyfile(picture, image)
            print(printable(f"\nWrote {image}"))
    return code if code >= 0 else 1


def _show(config: Config, options: argparse.Namespace, scratch: str, picture: Path | None) -> NoReturn:
    code = 130
    try:
        os.environ["PREFLIGHT"] = "0"  # the script may itself call the hook
        start_keeper(config, scratch)
        with launched(config, scratch) as launch:
            from preflight._cli.sample_view import show_scripts_sample

            code = 0 if show_scripts_sample(launch, options.split, options.index, picture, options.worker) else 1
    except ConfigError as error:
        Path(scratch, "refusal").write_text(str(error), errors="replace")
    except Exception:
        code = 3
        print(f"preflight itself failed:\n{printable(traceback.format_exc())}", file=sys.stderr)
    finally:
        sys.stdout.flush()
        os._exit(code)
