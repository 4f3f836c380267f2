"""Put a guard before each program that talks to other machines. It asks the keeper, and runs it or stands in for it."""

from __future__ import annotations

import inspect
import os
import shlex
import shutil
import subprocess
import sys
from typing import Any

from preflight._system.containment import client, stand_ins
from preflight._system.containment.client import Keeper
from preflight._system.containment.keeper.programs import JUDGES, OF_THE_CLUSTER

_ABSENT = "absent"  # the folder with the guards of programs that are not installed


def command_for(keeper: Keeper, real: str, program: str) -> list[str]:
    return [sys.executable, "-I", "-S", os.path.abspath(client.__file__), keeper.scratch, real, program]


def shadow(keeper: Keeper, folder: str) -> None:
    """Write the guards into `folder`, and put them on the PATH."""
    os.mkdir(absent := os.path.join(folder, _ABSENT))
    for program in JUDGES:
        if (real := shutil.which(program)) or program in OF_THE_CLUSTER:
            command = shlex.join(command_for(keeper, os.path.abspath(real) if real else "", program))
            with open(guard := os.path.join(folder if real else absent, program), "w") as file:
                file.write(f'#!/bin/sh\nexec {command} "$@"\n')
            os.chmod(guard, 0o755)
    os.environ["PATH"] = os.pathsep.join([folder, os.environ.get("PATH", os.defpath), absent])


def install(keeper: Keeper) -> None:
    """Guard the programs that Python starts by another way than that PATH."""
    signature = inspect.signature(subprocess.Popen.__init__)

    def start(real: Any, /, *args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        given, command = call.arguments, call.arguments["args"]
        if isinstance(command, list | tuple) and command and not given.get("shell") and not given.get("executable"):
            path = os.pathsep.join(os.get_exec_path(given.get("env")))
            program, found = os.path.basename(os.fsdecode(command[0])), shutil.which(os.fsdecode(command[0]), path=path)
            if program in JUDGES and found and not found.startswith(keeper.scratch):
                given["args"] = [*command_for(keeper, os.path.abspath(found), program), *command[1:]]
        real(*call.args, **call.kwargs)

    def which(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Libraries take another path where they find a scheduler."""
        found = real(*args, **kwargs)
        is_absent = isinstance(found, str) and found.startswith(keeper.scratch) and f"/{_ABSENT}/" in found
        return None if is_absent else found

    stand_ins.wrap_on_import("subprocess", {"Popen.__init__": start})
    stand_ins.wrap_on_import("shutil", {"which": which})
