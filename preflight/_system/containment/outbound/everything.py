"""Guard every way out of a Python process."""

from __future__ import annotations

from preflight._system.containment.client import Keeper
from preflight._system.containment.outbound import clearml, guards, http_calls, mail, sockets, storage, trackers
from preflight._system.containment.outbound.hub import Hub
from preflight._system.containment.outbound.mlflow import Mlflow
from preflight._system.containment.outbound.wandb import Wandb


def install(keeper: Keeper) -> None:
    sockets.install(keeper)
    services = [Hub(keeper).answer, Mlflow(keeper).answer, storage.answer]
    http_calls.install(keeper, services)
    mail.install(keeper)
    guards.install(keeper)
    Wandb(keeper)
    clearml.install()
    trackers.overrule_arguments()
