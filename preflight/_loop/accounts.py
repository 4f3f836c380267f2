"""What the runs of a rehearsed pre-emption tell of themselves."""

from __future__ import annotations

from dataclasses import dataclass, field

from preflight._loop.history import History
from preflight._loop.replicas import Replica
from preflight._loop.run_result import RunResult
from preflight._loop.training_state import TrainingState


@dataclass
class Checkpoint:
    """A step at which the script has saved, with the state that the uncut run went on from."""

    state: TrainingState
    line: str | None
    epochs: int  # that had begun
    is_between_epochs: bool
    holds_an_optimizer: bool = False


@dataclass
class Account:
    """Of the run that is cut off, or of the one that resumes it."""

    start: TrainingState = field(default_factory=lambda: TrainingState(0))
    checkpoints: list[Checkpoint] = field(default_factory=list)
    load_lines: list[str | None] = field(default_factory=list)  # before its first update
    history: History = field(default_factory=History)
    has_true_rates: bool = True  # after its first jump too
    result: RunResult | None = None  # None if it was cut off
    files: list[str] = field(default_factory=list)  # that it had written
    replicas: list[Replica] = field(default_factory=list)  # of its ranks
