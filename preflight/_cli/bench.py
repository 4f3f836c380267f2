"""preflight bench: time the loader, and say what to change."""

from __future__ import annotations

import argparse

from preflight._cli import outputs
from preflight._core.settings import BenchOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    outputs.add_arguments(parser, "json", "html")
    parser.add_argument("--tune", action="store_true", help="search the loader's settings, within checks.budget_s")
    parser.add_argument("--min-samples-per-s", metavar="N", type=rate, help="exit 1 if the loader is slower")


def run(options: argparse.Namespace) -> int:
    return outputs.run(options, bench=BenchOptions(options.tune, options.min_samples_per_s))


def rate(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError(text)
    return float(text)
