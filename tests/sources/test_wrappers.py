"""What a script iterates over in place of a plain DataLoader."""

import itertools

import pytest
import torch
from support import RARE, Net, Samples, Stream, assert_clean, features, loader, only, rarely, row, skipped
from torch import nn

import preflight


def check(data, model=None, **options):
    return preflight.check(model or Net(), data, loss=nn.CrossEntropyLoss(), raise_on_error=False, **options)


def bad_labels():
    return loader(rarely(lambda i: (features(i), 3)), num_workers=0)


class Wrapper:
    def __init__(self, loader, change=lambda batch: batch):
        self.loader, self.change, self.epochs = loader, change, 0

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        self.epochs += 1
        return map(self.change, self.loader)


def test_samples_are_named_behind_wrappers_that_rename_their_fields():
    wrapper = Wrapper(Wrapper(bad_labels()), lambda batch: {"x": batch[0], "y": batch[1]})
    report = check(wrapper, inputs=["x"], targets=["y"])
    assert only(report, "index-range").samples == RARE
    assert (report.to_dict()["coverage"]["train"]["total"], wrapper.epochs, wrapper.loader.epochs) == (160, 0, 0)


def test_a_wrapper_that_cannot_be_replayed_is_a_skipped_step():
    class Sized(Wrapper):
        def __iter__(self):
            batches = iter(self.loader)
            return iter([next(batches) for _ in range(len(self))])

    report = check(Sized(loader(num_workers=0)))
    assert not [finding for finding in report.findings if finding.severity != "info"], str(report)
    assert "wrapper" in str(report) and "step" in skipped(report)


def test_a_wrapper_that_catches_errors_is_read_whole():
    class Forgiving(Wrapper):
        def __iter__(self):
            batches = iter(self.loader)
            for _ in range(len(self)):
                try:
                    yield next(batches)
                except ZeroDivisionError:
                    continue

    assert_clean(check(Forgiving(loader(rarely(lambda i: 1 / 0), num_workers=0))))


@pytest.mark.heavy
def test_timms_prefetcher_turns_bytes_into_floats():
    timm_loader = pytest.importorskip("timm.data.loader")
    images = Samples(lambda i: ((features(i, 3, 4, 4).sigmoid() * 255).byte(), i % 3), 64)
    wrapper = timm_loader.PrefetchLoader(loader(images, num_workers=0), device=torch.device("cpu"))
    report = check(wrapper, nn.Sequential(nn.Flatten(), nn.Linear(48, 3)))
    assert_clean(report)
    assert report.to_dict()["coverage"]["train"] == {"scanned": 64, "stepped": 64, "total": 64}


@pytest.mark.heavy
def test_fabrics_loader_keeps_its_indices_and_its_epoch():
    wrapper = pytest.importorskip("lightning").Fabric(accelerator="cpu").setup_dataloaders(bad_labels())
    assert only(check(wrapper), "index-range").samples == RARE
    assert wrapper._num_iter_calls == 0


@pytest.mark.parametrize(
    ("source", "is_read"), [(lambda: ["a", "b"], True), (lambda: (name for name in "ab"), False)], ids=["list", "gen"]
)
def test_a_cycle_is_read_unless_it_draws_from_a_generator(source, is_read):
    stream = Stream(lambda: map(row, range(32)))
    stream.mirrors = itertools.cycle(source())
    coverage = check(loader(stream, num_workers=0)).to_dict()["coverage"]["train"]
    assert bool(coverage and coverage["stepped"]) == is_read
    assert next(stream.mirrors) == "a"
