import subprocess
import sys

import pytest

ASKS_NOTHING = """
import os, torch
asked = []
os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)  # Lightning sets it
for name in ("_cuda_getDeviceCount", "_cuda_init", "_cuda_getDevice"):
    setattr(torch._C, name, lambda *_, name=name: asked.append(name) or 0)
from preflight._session.warm import import_torch
import_torch()
assert not asked, asked
assert "PYTORCH_NVML_BASED_CUDA_CHECK" not in os.environ
"""


@pytest.mark.heavy
def test_the_parent_of_the_runs_asks_the_cuda_driver_nothing():
    done = subprocess.run([sys.executable, "-c", ASKS_NOTHING], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
