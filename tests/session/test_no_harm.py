"""A check leaves the user's files, connections and objects as it found them."""

import ctypes
import itertools
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import (
    RARE,
    Net,
    Samples,
    Stream,
    assert_clean,
    check_data,
    check_model,
    features,
    loader,
    only,
    row,
    skipped,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import preflight
from preflight._session import shield

STEPS_SEEN = 0


@pytest.fixture(params=["forked", "in place"])
def either_way(request, monkeypatch):
    """Steps run in place once CUDA has started."""
    if request.param == "in place":
        monkeypatch.setattr(shield, "can_fork", lambda _: False)


def labels(data):
    return [label for _, batch in data for label in batch.tolist()]


def plain_step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


class Cached(Samples):
    def __init__(self, path, lazy):
        super().__init__()
        self.path, self.cache = path, None
        if not lazy:
            self.open()

    def open(self):
        import h5py

        self.cache = self.cache or h5py.File(self.path, "a")
        return self.cache

    def __getitem__(self, index):
        if str(index) not in self.open():
            self.cache[str(index)] = features(index).numpy()
            self.cache.flush()
        return torch.tensor(self.cache[str(index)][:]), index % 3


@pytest.mark.parametrize(("lazy", "workers"), [(False, 0), (True, 0), (False, 2)])
def test_an_hdf5_cache_stays_whole(tmp_path, lazy, workers):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "cache.h5", "w") as cache:
        for index in range(80):
            cache[str(index)] = features(index).numpy()
    dataset = Cached(tmp_path / "cache.h5", lazy)
    report = check_data(dataset, num_workers=workers)
    only(report, "worker-unsafe", "warning") if workers else assert_clean(report)
    assert report.complete and all(torch.equal(dataset[index][0], features(index)) for index in range(160))
    dataset.cache.close()
    with h5py.File(tmp_path / "cache.h5") as cache:
        assert all(np.array_equal(cache[str(index)], features(index)) for index in range(160))


def test_a_refused_write_that_the_dataset_catches_is_no_fault(tmp_path):
    def read(index):
        try:
            with open(tmp_path / "index.txt", "a") as file:
                print(os.getpid(), file=file)
            return row(index)
        except OSError:
            return None

    assert_clean(check_data(Samples(read), num_workers=0))
    assert set((tmp_path / "index.txt").read_text().split()) == {str(os.getpid())}


def test_an_lmdb_stays_open_to_this_job_and_to_others(tmp_path):
    lmdb = pytest.importorskip("lmdb")
    with lmdb.open(str(tmp_path)) as database, database.begin(write=True) as transaction:
        transaction.put(b"row", b"x")
    database = lmdb.open(str(tmp_path), readonly=True)

    def read(index):
        with database.begin() as transaction:
            return features(index) * len(transaction.get(b"row")), index % 3

    data = loader(Samples(read, 600), num_workers=0, shuffle=False)
    assert_clean(preflight.check(None, data))
    assert labels(data) == [index % 3 for index in range(600)]
    other_job = f"import lmdb; lmdb.open({str(tmp_path)!r}, readonly=True).begin()"
    assert subprocess.run([sys.executable, "-c", other_job]).returncode == 0


def test_a_memmap_that_reads_change_is_unchanged_on_disk(tmp_path):
    np.random.default_rng(0).uniform(0, 255, (160, 16)).astype(np.float32).tofile(tmp_path / "pixels")
    before, pixels = (tmp_path / "pixels").read_bytes(), np.memmap(tmp_path / "pixels", np.float32, shape=(160, 16))

    def read(index):
        pixels[index] /= 255
        return torch.tensor(pixels[index])

    only(check_data(Samples(read), num_workers=0), "sample-aliasing", "warning")
    assert (tmp_path / "pixels").read_bytes() == before


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["memmap and files", "shared tensor and Manager"])
def test_a_cache_and_its_marks_stay_in_step(tmp_path, kind, workers):
    with multiprocessing.get_context("fork").Manager() as manager:
        if kind == "memmap and files":
            values = torch.from_numpy(np.memmap(tmp_path / "values", np.float32, "w+", shape=(160, 8)))
            is_marked, mark = (lambda i: (tmp_path / str(i)).exists()), (lambda i: (tmp_path / str(i)).touch())
        else:
            values, marks = torch.zeros(160, 8).share_memory_(), manager.dict()
            is_marked, mark = marks.__contains__, marks.setdefault

        def read(index):
            if not is_marked(index):
                values[index] = features(index)
                mark(index)
            return values[index].clone()

        assert_clean(report := check_data(Samples(read), num_workers=workers))
        assert "stays" in skipped(report)["no trace"]
        assert all(torch.equal(read(index), features(index)) for index in range(160))


def test_an_hdf5_cache_that_is_never_flushed_is_read_as_it_is(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "cache.h5", "a") as cache:

        def read(index):
            if str(index) not in cache:
                cache[str(index)] = features(index).numpy()
            return (values := torch.tensor(cache[str(index)][:])) / values.norm()

        assert_clean(check_data(Samples(read), num_workers=0))


def test_a_collate_function_that_writes_is_still_stepped(tmp_path):
    def collate(samples):
        (tmp_path / "last").write_text(str(len(samples)))
        return torch.utils.data.default_collate(samples)

    assert_clean(report := check_model(data=loader(num_workers=0, collate_fn=collate)))
    assert report.to_dict()["coverage"]["train"]["stepped"] == 160


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_workers_that_share_an_offset_are_found_in_any_mode(tmp_path, mode):
    np.arange(160 * 2**12, dtype=np.float32).tofile(tmp_path / "rows")
    with open(tmp_path / "rows", mode, buffering=0) as file:

        def read(index):
            file.seek(index * 2**14)
            time.sleep(0.0005)
            return torch.frombuffer(bytearray(file.read(64).ljust(64)), dtype=torch.float32)

        assert "share one offset" in only(check_data(Samples(read)), "worker-unsafe", "warning").message
        assert file.tell() == 0


@pytest.mark.heavy
def test_a_model_that_fabric_has_set_up_is_stepped():
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu", precision="bf16-mixed")
    model = Net()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    assert_clean(report := check_model(model, optimizer=optimizer))
    assert report.to_dict()["coverage"]["train"]["stepped"] == 160


def test_a_storage_that_limits_its_reads_is_no_fault_of_the_samples():
    reads = itertools.count()

    def read(index):
        if next(reads) > 20:
            raise ConnectionError("too many requests")
        return row(index)

    report = check_data(Samples(read))
    assert not report.ok and report.bad_samples() == [] and "storage" in report.findings[0].fix


def test_a_log_and_a_shared_counter_are_not_moved(tmp_path):
    counter = multiprocessing.Value("i", 0)

    def take_turns():
        while counter.value < 100:
            counter.value += 1
            print("read", file=log, flush=True)
            yield row(counter.value)

    with open(tmp_path / "log", "w") as log:
        assert_clean(check_data(Stream(take_turns)))
    assert counter.value == 0 and not (tmp_path / "log").read_text()


def test_a_connection_is_used_only_by_its_own_process():
    ours, theirs = socket.socketpair()
    echo = threading.Thread(target=lambda: [theirs.send(data) for data in iter(lambda: theirs.recv(1), b"")])
    echo.start()

    def read(index):
        ours.send(bytes([index]))
        return row(ours.recv(1)[0])

    with ours:
        assert_clean(report := check_model(data=Samples(read)))
        assert report.complete and torch.equal(read(7)[0], features(7))
    echo.join()


@pytest.mark.parametrize("remote", [range(160), RARE], ids=["all", "some"])
def test_a_thread_pool_is_no_hang_without_workers(remote):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        dataset = Samples(lambda index: pool.submit(row, index).result() if index in remote else row(index))
        assert_clean(report := check_model(data=dataset))
    assert report.complete


def test_a_hung_read_cleans_up_after_itself_or_its_file_is_named(tmp_path):
    def read(index):
        if index in RARE[:2]:
            with open(path := tmp_path / f"{index}.part", "w"):
                try:
                    time.sleep(1000)
                finally:
                    if index == RARE[1]:
                        path.unlink()
        return row(index)

    report = check_data(Samples(read), {"hang_s": 1, "budget_s": 5, "workers": 1})
    assert report.bad_samples() == RARE[:2] and [path.name for path in tmp_path.iterdir()] == ["17.part"]
    assert "17.part" in only(report, "sample-hang").message


class Endless(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.batches = len(self.batch_sampler)
        vars(self)["batch_sampler"] = type("Forever", (), {"__iter__": lambda _, s=self.batch_sampler: forever(s)})()
        self.iterator = super().__iter__()

    def __len__(self):
        return self.batches

    def __iter__(self):
        return itertools.islice(self.iterator, len(self))


def forever(sampler):
    while True:
        yield from sampler


def test_a_loader_that_keeps_a_live_iterator_still_gives_its_epoch():
    data = Endless(Samples(), 16, num_workers=2, timeout=30)
    assert_clean(report := check_model(data=data))
    assert report.complete and labels(data) == [index % 3 for index in range(160)]


@pytest.mark.heavy
def test_a_prepared_scheduler_and_a_global_are_put_back(either_way):
    accelerate = pytest.importorskip("accelerate")
    accelerator, model = accelerate.Accelerator(cpu=True), Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=4)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

    def step(model, batch):
        global STEPS_SEEN
        STEPS_SEEN += 1
        accelerator.backward(loss := plain_step(model, batch))
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        return loss

    assert_clean(check_model(model, step=step, optimizer=optimizer))
    assert STEPS_SEEN == 0 and scheduler.scheduler.last_epoch == 0 and optimizer.param_groups[0]["lr"] == 0.01


def test_a_graph_that_is_waiting_for_backward_still_runs(either_way):
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))
    loss = model(features(0, 4, 8)).square().sum()
    expected = torch.autograd.grad(loss, model.parameters(), retain_graph=True)
    assert_clean(check_model(model))
    loss.backward()
    assert all(map(torch.equal, expected, (parameter.grad for parameter in model.parameters())))


def test_an_iterator_that_the_step_advances_stays_where_it_was():
    weights = itertools.count(1)
    assert_clean(check_model(step=lambda model, batch: plain_step(model, batch) * next(weights)))
    assert next(weights) == 1


def test_in_place_a_change_that_cannot_be_undone_raises_whatever_raise_on_error_is(monkeypatch):
    monkeypatch.setattr(shield, "can_fork", lambda _: False)
    weights = itertools.count(1)
    with pytest.raises(preflight.PreflightError, match="cannot put back"):
        check_model(step=lambda model, batch: plain_step(model, batch) * next(weights))
    assert_clean(check_model(step=lambda model, batch: plain_step(model, batch) * np.random.default_rng().random()))


def test_a_step_that_needs_a_thread_runs_in_place():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert_clean(check_model(step=lambda model, batch: plain_step(model, batch) * pool.submit(abs, 1).result()))


def test_a_step_that_crashes_on_a_rare_sample_is_survived():
    def step(model, batch):
        if (batch[0] == 99).any():
            ctypes.string_at(0)
        return plain_step(model, batch)

    dataset = Samples(lambda i: (torch.full((8,), 99.0), 0) if i == 90 else row(i), 2000)
    assert "SIGSEGV" in only(check_model(data=dataset, step=step), "forward-error").message


@pytest.mark.heavy
def test_threads_that_have_computed_do_not_hang_the_fork():
    script = """if True:
        import torch, preflight
        model = torch.nn.Linear(512, 512)
        from preflight._system.openmp import pause_openmp
        threads, wanted = [], 2 if pause_openmp() else 1  # torch 2.6 has an OpenMP that cannot end its threads
        model(torch.randn(512, 512)).sum().backward()
        def step(model, batch):
            threads.append(torch.get_num_threads())
            return model(batch).sum() / (torch.get_num_threads() == wanted)
        preflight.check(model, torch.utils.data.DataLoader(torch.randn(512, 512), 256), step=step)
        assert not threads
        model(torch.randn(512, 512)).sum().backward()
    """
    assert subprocess.run([sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": "2"}).returncode == 0


@pytest.mark.parametrize("error", [ConnectionResetError(104, "reset"), RuntimeError("503 Slow Down")], ids=str)
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_read_that_fails_once_is_the_storages_fault(tmp_path, error, is_stream):
    def read(index):
        if index == 90 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise error
        return row(index)

    dataset = Stream(lambda: map(read, range(160))) if is_stream else Samples(read)
    report = check_model(data=loader(dataset, num_workers=1))
    assert "storage" in only(report, "sample-error", "warning").fix
    assert report.complete and report.bad_samples() == []


@pytest.mark.parametrize("draw", [np.random.rand, lambda: np.random.default_rng().random()], ids=["global", "fresh"])
def test_a_rare_random_failure_is_an_error_of_the_code(draw):
    def read(index):
        return features(index) * draw() if draw() > 0.002 else 1 / 0

    assert "random choice" in only(check_data(Samples(read, 8000)), "sample-error").fix


def test_one_seed_finds_the_same_random_failures():
    dataset = Samples(lambda index: row(index) if np.random.rand() > 0.002 else 1 / 0, 3000)
    first, second = (check_data(dataset, {"workers": workers}).bad_samples() for workers in (1, 2))
    assert first and first == second


def test_a_random_failure_that_only_the_loader_meets_is_not_the_workers(tmp_path):
    def read(index):
        is_real_worker = type(torch.utils.data.get_worker_info()).__module__.startswith("torch")
        if is_real_worker and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise ValueError("an unlucky crop")
        return row(index)

    assert "num_workers" not in only(check_data(Samples(read)), "sample-error").fix


def test_what_works_only_in_this_process_can_be_benchmarked_and_sampled():
    owner = os.getpid()

    class Sampler(torch.utils.data.Sampler):
        def __iter__(self):
            return iter(range(160) if os.getpid() == owner else 1 / 0)

    here_only = Samples(lambda index: row(index) if os.getpid() == owner else 1 / 0)
    report = preflight.bench(loader(here_only, num_workers=0), budget_s=2)
    assert report.ok and report.to_dict()["throughput"]["samples_per_s"] > 0
    assert_clean(check_data(Samples(), sampler=Sampler()))
    weights = torch.ones(160, dtype=torch.double, requires_grad=True)
    assert_clean(check_data(Samples(), sampler=torch.utils.data.WeightedRandomSampler(weights, 160)))


def test_samples_are_named_where_autograd_refuses_to_run_in_a_fork(monkeypatch):
    caller, engine = os.getpid(), torch.autograd._engine_run_backward

    def only_in_the_caller(*args, **kwargs):
        if os.getpid() != caller:
            raise RuntimeError("Unable to handle autograd's threading in combination with fork-based multiprocessing")
        return engine(*args, **kwargs)

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", only_in_the_caller)
    dataset = Samples(lambda i: (row(i)[0], 3) if i == 17 else row(i))
    assert only(check_model(data=dataset), "index-range").samples == [17]
