import ctypes
import os
import re
import sqlite3
import sys
import time

import cv2
import numpy as np
import pytest
import torch
from support import RARE, Samples, Stream, assert_clean, check_data, check_model, only, rarely, row, skipped
from torch.utils.data import SubsetRandomSampler

import preflight
from preflight.datasets import ImageFolder


def fail(index):
    raise ValueError(f"bad record {index}")


def test_a_healthy_dataset_is_read_whole():
    report = check_data(Samples())
    assert_clean(report)
    assert report.complete and report.to_dict()["coverage"]["train"] == {"scanned": 160, "stepped": 0, "total": 160}
    assert report.to_dict()["throughput"]["samples_per_s"] > 0


def test_samples_that_fail_in_one_way_are_one_finding_with_their_line():
    report = check_data(Samples(lambda i: fail(i) if i % 10 else row(i), 2000))
    finding = only(report, "sample-error")
    assert finding.count == 1800 and report.bad_samples() == [i for i in range(2000) if i % 10]
    assert "Sample 1: bad record 1. Sample 2: bad record 2." in finding.message
    assert finding.source.endswith(f"test_reading.py:{fail.__code__.co_firstlineno + 1}")


@pytest.mark.parametrize(
    "die", [lambda _: ctypes.string_at(0), lambda _: os._exit(3), sys.exit, lambda _: os.kill(os.getpid(), 9)]
)
def test_a_read_that_kills_its_process_is_pinned_and_the_scan_goes_on(die):
    report = check_data(rarely(die))
    assert only(report, "sample-crash").samples == RARE and report.complete


@pytest.mark.parametrize("hang", [lambda _: time.sleep(1000), lambda _: re.match("(a+)+$", "a" * 80 + "b")])
def test_a_hang_in_python_or_in_c_is_pinned_with_its_stack(hang):
    finding = only(check_data(rarely(hang), {"hang_s": 1, "budget_s": 5}), "sample-hang")
    assert finding.samples == RARE and "test_reading.py" in finding.source


def interrupt(_):
    raise KeyboardInterrupt


def test_a_read_that_raises_keyboard_interrupt_does_not_end_the_check():
    report = check_data(rarely(interrupt, lambda i: torch.full((4,), torch.nan if i == 3 else 1.0)))
    assert report.bad_samples() == [3, *RARE] and report.complete


def test_the_run_ends_when_every_read_hangs():
    report = check_data(Samples(lambda _: time.sleep(1000), 10_000), {"hang_s": 0.5, "budget_s": 2})
    assert only(report, "sample-hang").count < 100 and not report.complete


def test_a_fault_that_the_sampler_never_reaches_is_info():
    report = check_data(rarely(fail), sampler=SubsetRandomSampler([i for i in range(160) if i not in RARE]))
    assert report.ok and [(f.severity, f.samples) for f in report.findings if f.code == "sample-error"] == [
        ("info", RARE)
    ]


def test_drop_last_that_leaves_no_batch():
    assert "drop_last" in only(check_data(Samples(count=9), drop_last=True), "dataset-length").message


def test_a_billion_samples_are_sampled_and_the_report_says_so():
    report = check_data(Samples(lambda i: (float(i), i % 2), 10**9), {"budget_s": 1}, shuffle=False)
    assert report.ok and not report.complete and "95% confidence" in str(report) and "incomplete" in str(report)


def test_an_endless_stream_is_read_as_far_as_the_budget_goes():
    def endless():
        while True:
            yield torch.rand(4)

    report = check_data(Stream(endless), {"budget_s": 1})
    assert_clean(report)
    assert not report.complete and report.to_dict()["coverage"]["train"]["total"] is None


def test_a_streams_failure_is_named_by_position():
    stream = Stream(lambda: (fail(i) if i == 77 else row(i) for i in range(100)))
    assert only(check_data(stream, num_workers=0), "sample-error").samples == [77]


def test_getitems_is_narrowed_to_one_sample():
    class Many(Samples):
        def __getitems__(self, indices):
            return [fail(i) if i in RARE else row(i) for i in indices]

    assert only(check_data(Many()), "sample-error").samples == RARE


def test_the_fix_names_the_method_that_makes_the_samples():
    def make(index):
        return {"x": None if index == 17 else 1.0}

    class Many(Samples):
        def __getitems__(self, indices):
            return list(map(make, indices))

    for dataset, method in ((Many(), "Many.__getitems__"), (Samples(make), "Samples.__getitem__,")):
        finding = only(check_data(torch.utils.data.Subset(dataset, range(100))), "sample-structure")
        assert method in finding.fix and "In 1 of 100 samples field x is None" in finding.message


class Skipping(Samples):
    def __init__(self, left_out):
        super().__init__()
        self.left_out = left_out

    def __getitems__(self, indices):
        return [row(i) for i in indices if i not in self.left_out]


@pytest.mark.parametrize("left_out", [RARE, [0, 159]])
def test_getitems_may_leave_a_sample_out(left_out):
    for report in (check_data(Skipping(left_out)), check_model(data=Skipping(left_out))):
        assert_clean(report)
        assert report.complete


@pytest.mark.parametrize(("left_out", "batch_size"), [(RARE, 1), (range(160), 16)])
def test_getitems_that_leaves_nothing_of_a_batch(left_out, batch_size):
    report = check_data(Skipping(left_out), batch_size=batch_size)
    assert not report.ok and report.complete


def test_a_connection_that_works_only_here_is_no_fault_without_workers():
    table = sqlite3.connect(":memory:")

    class Rows(Samples):
        connection = None

        def __getitem__(self, index):
            return float(self.connection.execute("select ?", (index,)).fetchone()[0])

    dataset = Rows()
    dataset.connection = table
    report = check_data(dataset, num_workers=0)
    assert_clean(report)
    assert report.complete and "loader" in skipped(report)


@pytest.mark.parametrize("extension", ["jpg", "png"])
def test_image_folder_names_files_that_are_cut_short_or_empty(tmp_path, extension):
    folder = tmp_path / "café au lait" / "cats"
    folder.mkdir(parents=True)
    for number in range(12):
        pixels = np.random.default_rng(number).integers(0, 255, (64, 80, 3), dtype=np.uint8)
        (folder / f"{number:02}.{extension.upper()}").write_bytes(cv2.imencode(f".{extension}", pixels)[1])
    cut, empty = folder / f"03.{extension.upper()}", folder / f"07.{extension.upper()}"
    cut.write_bytes(cut.read_bytes()[:2000])
    empty.write_bytes(b"")
    assert only(check_data(ImageFolder(folder.parent, 32)), "sample-error").files == {3: str(cut), 7: str(empty)}


@pytest.mark.parametrize(("fields", "certain"), [((0, 1), False), (("image", "mask"), True)])
def test_of_an_image_and_its_mask_the_odd_one_is_named(tmp_path, fields, certain):
    folder = tmp_path / "mask study"
    folder.mkdir()
    for index in range(40):
        np.save(folder / f"image{index}.npy", np.random.rand(3, 8, 8))
        np.save(folder / f"mask{index}.npy", np.random.rand(8, 9 if index == 17 else 8))

    def pair(index):
        arrays = [np.load(folder / f"{name}{index}.npy") for name in ("image", "mask")]
        return dict(zip(fields, arrays, strict=True)) if certain else tuple(arrays)

    finding = only(check_data(Samples(pair, 40)), "sample-shape")
    assert finding.files == {17: str(folder / "mask17.npy")} and ("image17.npy" in finding.message) != certain


@pytest.mark.heavy
def test_real_photographs_through_resnet18(tmp_path):
    photos, models = pytest.importorskip("skimage.data"), pytest.importorskip("torchvision.models")
    for number, name in enumerate(["astronaut", "chelsea", "coffee", "rocket", "camera", "coins"]):
        (folder := tmp_path / str(number % 2)).mkdir(exist_ok=True)
        cv2.imwrite(str(folder / f"{name}.jpg"), np.atleast_3d(getattr(photos, name)())[..., ::-1])

    def check():
        data = torch.utils.data.DataLoader(ImageFolder(tmp_path, 64), 3, shuffle=True)
        model, loss = models.resnet18(num_classes=2), torch.nn.CrossEntropyLoss()
        return preflight.check(model, data, loss=loss, raise_on_error=False)

    assert_clean(check())
    damaged = tmp_path / "0" / "coffee.jpg"
    damaged.write_bytes(damaged.read_bytes()[:9000])
    assert list(only(check(), "sample-error").files.values()) == [str(damaged)]
