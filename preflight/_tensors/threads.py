"""Give replayed and hollow steps one thread. Their arithmetic is small, and to wake the others takes longer."""

from __future__ import annotations

import torch

_usual: list[int] = []  # their number, while there is only one


def use_one_thread(is_wanted: bool) -> None:
    if is_wanted and not _usual:
        _usual.append(torch.get_num_threads())
        torch.set_num_threads(1)
    elif _usual and not is_wanted:
        torch.set_num_threads(_usual.pop())
