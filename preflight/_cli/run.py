"""preflight run: check a training script, or the job that a config describes."""

from __future__ import annotations

import argparse

from preflight._cli import outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    outputs.add_arguments(parser, "json", "html", "junit")
    parser.add_argument("--full", action="store_true", help="lift the time budget: read and step every sample")
    parser.add_argument("--resume-args", metavar='"ARGS"', help="what makes the script resume, to rehearse that")


def run(options: argparse.Namespace) -> int:
    return outputs.run(options, full=options.full)
