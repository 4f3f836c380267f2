"""The GPUs that a job can be checked for.

The rates are the dense peaks of NVIDIA's data sheets, with sums in float32. The memory is about what CUDA reports as
the total, which is less than the size that a GPU is sold by.
"""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: float
    capability: tuple[int, int]
    processors: int
    fp32_tflops: float
    tf32_tflops: float  # without TF32, that of float32
    fp16_tflops: float
    bandwidth_gbs: float


GPUS = (
    Gpu("t4", 14.7, (7, 5), 40, 8.1, 8.1, 65, 320),
    Gpu("v100-16gb", 15.8, (7, 0), 80, 15.7, 15.7, 125, 900),
    Gpu("v100-32gb", 31.7, (7, 0), 80, 15.7, 15.7, 125, 900),
    Gpu("l4", 22.0, (8, 9), 58, 30.3, 60, 121, 300),
    Gpu("a10g", 22.1, (8, 6), 80, 35, 35, 70, 600),
    Gpu("l40s", 44.4, (8, 9), 142, 91.6, 183, 362, 864),
    Gpu("rtx-3090", 23.6, (8, 6), 82, 35.6, 35.6, 71, 936),
    Gpu("rtx-4090", 23.5, (8, 9), 128, 82.6, 82.6, 165, 1008),
    Gpu("a100-40gb", 39.4, (8, 0), 108, 19.5, 156, 312, 1555),
    Gpu("a100-80gb", 79.2, (8, 0), 108, 19.5, 156, 312, 2039),
    Gpu("a100-80gb-pcie", 79.2, (8, 0), 108, 19.5, 156, 312, 1935),
    Gpu("h100", 79.1, (9, 0), 132, 67, 495, 989, 3350),
    Gpu("h200", 139.7, (9, 0), 132, 67, 495, 989, 4800),
    Gpu("b200", 178.4, (10, 0), 148, 75, 1125, 2250, 7700),
)


def gpu_named(name: str) -> Gpu:
    """Take any letter case, with or without hyphens. Raises ValueError, which names the nearest."""
    wanted, known = _bare(name), {_bare(gpu.name): gpu for gpu in GPUS}
    if wanted in known:
        return known[wanted]
    near = [each for each in known if wanted and each.startswith(wanted)] or difflib.get_close_matches(wanted, known)
    hint = f" Did you mean {' or '.join(known[each].name for each in near)}?" if near else ""
    raise ValueError(f"there is no GPU named {name}.{hint} `preflight gpus` lists them")


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
