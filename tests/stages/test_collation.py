import collections
import dataclasses
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import RARE, Samples, assert_clean, check_data, features, loader, loud, only, rarely, row, skipped
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from preflight._core.deadline import Deadline
from preflight._search.bisector import Bisector
from preflight._stages import data as data_stage

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Box:
    corners: torch.Tensor


def packed(index, count):
    """One column of a point cloud's records."""
    points = np.zeros(count, [("z", "f4"), ("class", "u1")])
    points["z"] = features(index, count)
    return points["z"]


def labelled(dtype):
    return lambda i: (features(i), torch.tensor(i % 3).to(dtype))


@pytest.mark.parametrize(
    ("dataset", "code", "field"),
    [
        (rarely(labelled(torch.float64), labelled(torch.int64)), "sample-dtype", "1"),
        (rarely(labelled(torch.uint16), labelled(torch.int16)), "sample-dtype", "1"),
        (rarely(lambda i: {"x": 1.0}, lambda i: {"x": 1.0, "y": 2}), "sample-structure", ""),
        (
            rarely(lambda i: {"p": Point(features(i, 2), 1)}, lambda i: {"p": Point(features(i), 1)}),
            "sample-shape",
            "p.x",
        ),
    ],
)
def test_the_minority_is_named(dataset, code, field):
    finding = only(check_data(dataset), code)
    assert (finding.samples, finding.field) == (RARE, field)


@pytest.mark.parametrize("value", [Image.linear_gradient("L"), Box(torch.rand(4)), np.array([None, 1])])
def test_values_that_default_collate_cannot_take(value):
    assert only(check_data(Samples(lambda i: (value, i))), "sample-uncollatable").field == "0"


@pytest.mark.parametrize(
    "odd", [lambda image: image[:, :99], lambda image: image.double() / 0, lambda image: image * 255]
)
def test_large_samples_are_let_go_as_they_are_read_and_lose_nothing(odd):
    def image(index):
        return torch.rand(3, 320, 320, generator=torch.Generator().manual_seed(index))

    assert check_data(rarely(lambda i: (odd(image(i)), 0), lambda i: (image(i), 0)), batch_size=2).bad_samples() == RARE


def test_a_size_that_follows_the_index():
    rows = torch.randn(160, 4)
    assert "follows the index" in only(check_data(Samples(lambda i: rows[:i])), "sample-shape").message


def test_a_value_that_a_worker_silently_changes():
    dataset = rarely(lambda i: torch.tensor(300), lambda i: torch.tensor(7, dtype=torch.uint8))
    assert any(f.code == "sample-dtype" and f.samples == RARE for f in loud(check_data(dataset)))


def pad(samples):
    return pad_sequence([x for x, _ in samples], batch_first=True), torch.tensor([y for _, y in samples])


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Samples(lambda i: (features(i, 1 + i % 9), 0)), {"collate_fn": pad}),
        (Samples(lambda i: (features(i, 1 + i % 9), 0)), {"batch_size": 1}),
        (Samples(lambda i: (features(i, 1 + i % 9), 0)), {"batch_size": None}),
        (Samples(lambda i: features(i, 1 + i // 40)), {"batch_sampler": torch.arange(160).view(-1, 8).tolist()}),
        (Samples(lambda i: Image.linear_gradient("L")), {"collate_fn": lambda images: np.stack(images)}),
        (rarely(lambda i: (features(i), np.int64(1))), {}),
    ],
)
def test_what_the_loader_handles_is_no_finding(dataset, options):
    assert_clean(check_data(dataset, **options))


def test_both_splits_are_checked():
    report = check_data(
        Samples(), {"val_loader": loader(rarely(lambda i: (features(i, 9), 0), lambda i: row(i + 999)))}
    )
    assert (
        only(report, "sample-shape").split == "val" and report.bad_samples("val") == RARE and not report.bad_samples()
    )


DTYPES = st.sampled_from([torch.float32, torch.float64, torch.int64, torch.int16, torch.uint16])
VALUES = st.one_of(
    st.builds(lambda shape, dtype: torch.ones(shape).to(dtype), st.sampled_from([(), (2,), (3,), (2, 1)]), DTYPES),
    st.sampled_from([1, 1.0, "a", None, [1, 1], [1, 1, 1], {"k": 1}, {"j": 1}, np.ones(2, np.float32)]),
)
NESTS = st.sampled_from([lambda v: v, lambda v: (v, 0), lambda v: {"a": {"b": v}}, lambda v: Point(0, v)])


def collates(*samples):
    try:
        default_collate(list(samples))
    except Exception:
        return False
    return True


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(VALUES, VALUES, NESTS, st.sets(st.integers(0, 39), max_size=4))
def test_no_go_exactly_when_some_pair_fails_to_collate(usual, odd, nest, places):
    samples = [nest(odd if index in places else usual) for index in range(40)]
    kinds = [nest(usual), *[nest(odd)] * bool(places)]
    report = check_data(Samples(samples.__getitem__, 40), {"workers": 0}, num_workers=0, batch_size=4)
    assert report.ok == all(collates(*pair) for pair in itertools.product(kinds, repeat=2)), str(report)
    if not report.ok and collates(kinds[0], kinds[0]):
        assert report.bad_samples() == sorted(places)


@pytest.mark.parametrize("count", [8, 50_000])
@pytest.mark.parametrize(
    "odd",
    [
        lambda i, count: packed(i, count)[None],
        lambda i, count: features(i, 1, count).numpy()[::-1],
        lambda i, count: features(i, 1, count).to_sparse(),
        lambda i, count: features(i, 1, 2 * count).numpy().astype(">f4")[:, ::2],
    ],
    ids=["packed", "flipped axis of one", "sparse", "big-endian view"],
)
def test_a_rare_layout_that_torch_refuses(odd, count):
    like = torch.as_tensor if torch.is_tensor(odd(0, count)) else np.asarray
    dataset = rarely(lambda i: odd(i, count), lambda i: like(features(i, 1, count)))
    with pytest.raises((RuntimeError, ValueError)):
        default_collate([dataset[RARE[0]], dataset[0]])
    assert only(check_data(dataset), "sample-uncollatable").samples == RARE


def test_a_column_of_records_that_torch_takes():
    assert_clean(check_data(Samples(lambda i: packed(i, 8).copy())))
    assert_clean(check_data(Samples(lambda i: np.full(8, i, [("z", "f4"), ("class", "i4")])["z"])))


def test_a_collate_failure_that_only_the_real_loader_meets():
    class Marked(Samples):
        def __iter__(self):  # as a sampler: the checks draw from one copy of it, and the real loader from another
            dataset.is_drawing = True
            return iter(range(160))

    def collate(samples):
        if getattr(dataset, "is_drawing", False):
            raise ValueError("no batch today")
        return default_collate(samples)

    dataset = Samples()
    report = check_data(dataset, sampler=Marked(), collate_fn=collate, num_workers=0)
    assert "a batch of the real loader's" in only(report, "collate-error").message


def with_optional_keys(index):
    """Each tenth sample lacks its own set of keys."""
    gone = 0 if index % 10 else 1 + index // 10
    return {"x": features(index)} | {f"key{bit}": 1.0 for bit in range(8) if not gone >> bit & 1}


def test_hundreds_of_structures_are_all_listed():
    finding = only(check_data(Samples(with_optional_keys, 2000)), "sample-structure")
    assert finding.samples == list(range(0, 2000, 10))


def test_structures_that_there_was_no_time_for_are_reported(monkeypatch):
    find = data_stage.find_clashes
    monkeypatch.setattr(data_stage, "find_clashes", lambda batches, _: find(batches, Deadline(0)))
    report = check_data(Samples(with_optional_keys, 2000))
    assert not report.ok and "has 201 forms" in skipped(report)["sample-structure"]


def video(index, odd=None):
    frames = [{"pixels": frame, "name": f"frame {index}"} for frame in features(index, 24, 4, 4)]
    if odd:
        frames[1 + index % 23] = odd(frames[0])
    return {"frames": frames, "label": index % 3}


@pytest.mark.parametrize(
    ("odd", "code", "field"),
    [
        (lambda frame: frame | {"pixels": torch.rand(4, 5)}, "sample-shape", "frames.*.pixels"),
        (lambda frame: frame | {"pixels": None}, "sample-structure", "frames.*.pixels"),
        (lambda frame: frame | {"pixels": "missing"}, "sample-dtype", "frames.*.pixels"),
        (lambda frame: {"name": "no pixels"}, "sample-structure", "frames.*"),
    ],
)
def test_an_odd_item_late_in_a_long_list_is_named(odd, code, field):
    findings = loud(check_data(rarely(lambda i: video(i, odd), video)))
    assert {(finding.code, finding.field) for finding in findings} == {(code, field)}
    assert sorted({index for finding in findings for index in finding.samples}) == RARE
    assert any(f"in sample {index}, frames.{1 + index % 23}" in findings[0].message for index in RARE)


@pytest.mark.parametrize("source", ["_passing_candidates", "_draw_companies"])
def test_a_sample_is_named_though_a_batch_that_it_leads_passes(monkeypatch, source):
    """After a string, default_collate takes anything. Such a batch is otherwise drawn only by chance."""
    real = getattr(Bisector, source)

    def led_by_90_first(self, *args):
        if source == "_passing_candidates" or args[0] != 90:  # which is no company for itself
            yield [90, *range(20, 35)]
        yield from real(self, *args)

    monkeypatch.setattr(Bisector, source, led_by_90_first)
    report = check_data(rarely(lambda i: video(i, lambda frame: frame | {"pixels": "missing"}), video))
    assert only(report, "sample-dtype").samples == RARE


def test_the_items_of_a_long_list_may_differ_where_every_sample_agrees():
    def crops(index):
        return [features(index, 8, 8)] * 2 + [features(index, 4, 4)] * 18

    assert_clean(check_data(Samples(crops)))


@pytest.mark.parametrize("batch_size", [2, 16])
def test_no_item_is_blamed_for_a_shape_that_varies_in_good_samples_too(batch_size):
    def collate(samples):
        assert not any(index in RARE for index, _ in samples)
        return len(samples)

    dataset = Samples(lambda i: (i, [torch.ones(1)] + [torch.ones(1 + i)] * 20))
    finding = only(check_data(dataset, collate_fn=collate, batch_size=batch_size), "collate-error")
    assert (finding.samples, finding.field) == (RARE, None)
