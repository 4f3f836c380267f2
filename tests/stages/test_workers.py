import resource

import numpy as np
import pytest
import torch
from support import Samples, Stream, assert_clean, check_data, check_model, features, loader, loud, only, row
from torch.utils.data import IterableDataset, TensorDataset, get_worker_info

from preflight._system import host


@pytest.mark.heavy
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods(method):
    report = check_data(
        TensorDataset(torch.randn(64, 4)), {"workers": 1}, num_workers=1, multiprocessing_context=method
    )
    assert_clean(report)
    assert report.complete and report.to_dict()["throughput"]["samples_per_s"] > 0


class Ranged(IterableDataset):
    """`halve` gives each of two workers its part. It never asks how many there are."""

    def __init__(self, make):
        self.make, self.indices = make, range(200)

    def __iter__(self):
        return map(self.make, self.indices)


def halve(number):
    get_worker_info().dataset.indices = range(100 * number, 100 * number + 100)


def alternate(number):
    get_worker_info().dataset.indices = range(number, 200, 2)


def file_for_each_worker(make):
    return Stream(lambda: map(make, [range(100), range(100, 200)][get_worker_info().id]))


DIVIDED = {
    "halves": lambda make: check_data(Ranged(make), worker_init_fn=halve),
    "alternate": lambda make: check_data(Ranged(make), worker_init_fn=alternate),
    "only in workers": lambda make: check_data(file_for_each_worker(make)),
}


@pytest.mark.parametrize("check", DIVIDED.values(), ids=DIVIDED)
def test_a_stream_divided_by_a_fixed_count_is_read_whole(check):
    assert_clean(report := check(row))
    assert report.complete and report.to_dict()["coverage"]["train"]["total"] == 200


@pytest.mark.parametrize("check", DIVIDED.values(), ids=DIVIDED)
@pytest.mark.parametrize(
    ("odd", "code"), [(lambda i: (features(i, 9), 0), "sample-shape"), (lambda _: 1 / 0, "sample-error")]
)
def test_a_fault_in_the_second_workers_part(check, odd, code):
    assert only(check(lambda i: odd(i) if i == 151 else row(i)), code).samples == [151]


def test_the_second_workers_part_goes_through_the_step():
    stream = file_for_each_worker(lambda i: (features(i), 3 if i == 151 else i % 3))
    finding = only(check_model(data=loader(stream)), "index-range")
    assert finding.samples == [151] and "sample 51 of worker 1" in finding.message


def quota(make):
    def hundred_for_each():
        info = get_worker_info()
        return map(make, range(info.id, 100 * info.num_workers, info.num_workers) if info else range(100))

    return Stream(hundred_for_each)


def test_a_stream_that_gives_each_worker_its_own_hundred():
    assert_clean(report := check_data(quota(row)))
    assert report.complete and report.to_dict()["coverage"]["train"]["total"] == 200
    finding = only(check_data(quota(lambda i: (features(i, 9), 0) if i == 151 else row(i))), "sample-shape")
    assert finding.samples == [175] and "sample 75 of worker 1" in finding.message


def test_a_fault_in_a_part_that_no_worker_gets_is_no_error():
    dataset = Ranged(lambda i: 1 / 0 if i == 250 else row(i))
    dataset.indices = range(300)
    assert_clean(check_data(dataset, worker_init_fn=halve))


def test_parts_that_run_past_the_streams_end():
    rows = [row(i) for i in range(101)]

    def rounded_up():
        info = get_worker_info()
        size = -(-101 // info.num_workers)
        return (rows[i] for i in range(info.id * size, info.id * size + size))

    assert "divides the samples" in only(check_data(Stream(rounded_up)), "worker-unsafe").fix


def test_workers_that_differ_only_in_their_augmentation_are_read_once():
    stream = Stream(lambda: (features(i) + np.random.rand() for i in range(100)))
    assert check_data(stream, worker_init_fn=np.random.seed).to_dict()["coverage"]["train"]["total"] == 100


@pytest.mark.parametrize("dataset", [Samples(), file_for_each_worker(row)], ids=["map", "stream"])
@pytest.mark.parametrize("failing", [0, 1])
def test_a_worker_init_fn_that_fails_in_one_worker(dataset, failing):
    report = check_data(dataset, {"workers": 1}, worker_init_fn=lambda number: 1 / (number - failing))
    finding = only(report, "worker-unsafe")
    assert "worker_init_fn" in finding.message and "test_workers.py:" in finding.source


def test_the_advice_for_a_fixed_seed_works_as_written():
    dataset = Samples(lambda i: features(i) + np.random.rand())
    finding = only(check_data(dataset, worker_init_fn=lambda _: np.random.seed(0)), "worker-rng", "warning")
    seed = finding.fix.partition(" from ")[2].partition(",")[0]
    assert_clean(check_data(dataset, worker_init_fn=lambda _: np.random.seed(eval(seed))))


TABLE, LARGE_TABLE = torch.rand(160, 2**12), torch.rand(160, 2**14)


@pytest.mark.parametrize(
    ("read", "ok"),
    [
        (lambda i: torch.rand(2**17)[:64], False),
        (lambda i: torch.rand(64).expand(2**11, -1), True),
        (TABLE.__getitem__, True),
        (lambda i: LARGE_TABLE[i, :64], False),
        (lambda i: torch.sparse_coo_tensor([[i], [i]], [1.0], (10**5, 10**5), check_invariants=True), True),
    ],
    ids=["crop", "expanded", "rows of one table", "rows of a table that two workers cannot share", "sparse"],
)
def test_a_view_takes_the_shared_memory_of_its_storage(read, ok):
    report = check_data(Samples(read), {"machine": {"shm_gib": 1 / 64}}, collate_fn=list)
    assert [f.code for f in loud(report)] == ["host-memory"] * (not ok)


def test_a_batch_of_more_tensors_than_a_worker_may_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        dataset = Samples(lambda i: [torch.rand(4) for _ in range(100)], 64)
        report = check_data(dataset, {"hang_s": 1, "budget_s": 4}, collate_fn=list)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert "descriptors" in only(report, "host-memory").message


def test_a_cache_that_grows_past_the_memory():
    cache = {}
    dataset = Samples(lambda i: torch.from_numpy(cache.setdefault(i, np.full(2**13, i + 0.5))[:2] * [1, 2]), 10**7)
    assert "Each read keeps" in only(check_data(dataset, {"budget_s": 4}, shuffle=False), "host-memory").message


def test_a_containers_limits_are_read_from_its_cgroup(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    (tmp_path / "membership").write_text("0::/job\n")
    (tmp_path / "job" / "cpu.max").write_text("100000 100000\n")
    (tmp_path / "job" / "memory.max").write_text("max\n")
    (tmp_path / "memory.max").write_text(f"{2**30}\n")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    assert (host.usable_cores(), host.total_memory()) == (1, 2**30)
    (tmp_path / "job" / "memory.high").write_text(f"{2**29}\n")
    assert host.total_memory() == 2**29


@pytest.mark.parametrize(("address", "ranks"), [("127.0.0.1", 4), ("node-0", 1)])
def test_lightnings_ranks_share_this_machine_if_they_meet_on_loopback(monkeypatch, address, ranks):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("MASTER_ADDR", address)
    assert host.ranks_on_node() == ranks
