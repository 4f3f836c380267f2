"""Import torch and the engine once, in the process that every run of a script is forked from."""

from __future__ import annotations

import gc
import importlib
import os
from unittest import mock


def import_torch() -> None:
    """None of the user's code runs here, since nothing is contained yet."""
    # A process that has asked the CUDA driver anything, even for its GPUs, cannot use them after a fork.
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        gc.disable()  # the imports make a million objects, and no garbage
        for module in ("torch", "torch._dynamo", "preflight._engine.script", "preflight._session.family"):
            importlib.import_module(module)
        importlib.import_module("preflight._engine.judge").all_rules()
        gc.freeze()  # or each fork's first collection would copy every page
        gc.enable()
