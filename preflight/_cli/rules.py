"""preflight rules: list the rules, or explain one."""

from __future__ import annotations

import argparse

from preflight._core.errors import ConfigError
from preflight._core.words import suggestion
from preflight._rules.catalogue import FILES, page_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("code", metavar="CODE", nargs="?", help="a rule's code, such as sample-shape")


def run(options: argparse.Namespace) -> int:
    if options.code is None:
        print("\n".join(f"{code:21}{page_of(code).summary}" for code in FILES))
    elif (code := options.code.strip().lower()) in FILES:
        print(page_of(code).markdown().replace("**", "").removeprefix("## "), end="")
    else:
        raise ConfigError(f"there is no rule {options.code}.{suggestion(options.code, FILES)}")
    return 0
