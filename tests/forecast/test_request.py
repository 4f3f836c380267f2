import pytest

from preflight._forecast.request import slurm_flags
from preflight._forecast.workload import Feed, Workload


@pytest.mark.parametrize(
    ("workers", "needed", "cores"),
    [(0, 3, 1), (8, 2, 8), (8, 8, 9), (8, 20, 9)],
    ids=["no workers", "some are idle", "all are busy", "too few"],
)
def test_the_step_gets_a_core_of_its_own_only_where_every_worker_is_busy(workers, needed, cores):
    """Or a script that has a worker for each core would be told to ask for more at each check."""
    feed = Feed(100, 1, workers, prefetch=2, batch_s=0.1, cpu_s=0.1, batch_bytes=0, worker_bytes=0)
    flags = slurm_flags(Workload(100, True, 1.0, train_feed=feed), True, 1, needed, None)
    assert f"--cpus-per-task={cores} " in flags
