"""Two ranks with one reader each scan `photos`, beside one process with one reader."""

import os
import socket

from benchmarks.common import PAIRS, WORKLOADS, report_of, spread

os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def scan_s(*launcher: str) -> float:
    report = report_of("run", WORKLOADS["photos"], "--full", "checks.workers=1", launcher=launcher)
    assert report["complete"]
    return report["timings"]["scan_s"]


def two_ranks() -> float:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return scan_s(
        "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    )


print(f"two ranks are {spread([scan_s() / two_ranks() for _ in range(PAIRS)])} times as fast as one (target 1.7)")
