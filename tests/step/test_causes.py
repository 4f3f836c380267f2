"""Only what is guilty is blamed: the sample, the field, the file, or the way that the job was described."""

import json
import random
import re
import time

import numpy as np
import pytest
import torch
from PIL import Image
from support import RARE, Net, Samples, Stream, check_data, check_model, features, loader, loud, only, rarely, row
from torch import nn
from torch.nn import functional as F

import preflight
from preflight._report.hook_words import for_hook


def wrapped(index):
    try:
        raise OSError("image file is truncated")
    except OSError as error:
        raise RuntimeError("applying transform <Load>") from error


def raised_by_a_handler(index):
    try:
        int("image file is truncated")
    except ValueError:
        raise RuntimeError("bad record")  # noqa: B904


def fallback_that_fails(index):
    try:
        return {}["not cached"]
    except KeyError:
        return wrapped(index)


@pytest.mark.parametrize("read", [wrapped, raised_by_a_handler, fallback_that_fails])
def test_the_cause_of_a_wrapped_exception_is_shown(read):
    finding = only(check_data(rarely(read)), "sample-error")
    assert "image file is truncated" in finding.message and "not cached" not in finding.message


def test_a_sample_that_fails_in_every_company_is_named():
    def forward(net, x):
        if (x[:, 3] == features(17)[3]).any():
            raise ValueError("no")
        return net.fc(x)

    finding = only(check_model(Net(forward)), "forward-error")
    assert finding.samples == [17] and "fails among good ones" in finding.message


def test_no_sample_is_blamed_for_what_the_model_cached():
    def forward(net, x):
        if not hasattr(net, "last"):
            net.last = len(x) - 1
        return net.fc(x) + x[net.last].sum()

    def join(samples):
        return torch.cat(samples), torch.arange(sum(map(len, samples))) % 3

    graphs = Samples(lambda index: features(index, 6 + index % 8, 8))
    finding = only(check_model(Net(forward), loader(graphs, collate_fn=join, num_workers=0)), "forward-error")
    assert finding.samples is None and "cache" in finding.fix


def test_samples_that_fail_only_with_their_like_are_named_all_or_not_at_all():
    def loss(output, weight):
        return (output.square() * weight).sum() / weight.sum()

    data = Samples(lambda index: (features(index), torch.full((3,), float(index % 5 > 1))))
    report = check_model(data=loader(data, batch_size=4, num_workers=0), loss=loss)
    assert report.bad_samples() in ([], [index for index in range(160) if index % 5 < 2])
    assert "among good ones" not in only(report, "loss-nonfinite").message


@pytest.mark.parametrize(
    ("make", "code"),
    [(lambda i: (features(i), 3 + i % 2), "index-range"), (lambda i: (features(i) * np.nan, 0), "sample-nonfinite")],
)
def test_where_every_sample_fails_none_is_named(make, code):
    assert only(check_model(data=Samples(make)), code).samples is None


def vae():
    return Net(lambda net, x: (net.out(net.mu(x)), net.mu(x), -net.mu(x)), mu=nn.Linear(8, 2), out=nn.Linear(2, 8))


def vae_loss(recon, x, mu, logvar):
    return F.mse_loss(recon, x) + (mu.square() + logvar.exp() - logvar).mean()


def pasted(text, loss):
    names = {"loss_fn": loss}
    exec(text[text.index("def step") :], names)
    return names["step"]


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    ("build", "loss"),
    [
        (vae, vae_loss),
        (lambda: nn.Linear(8, 8), nn.MSELoss()),
        (lambda: Net(lambda net, x: {"hidden": x.sum(), "logits": net.fc(x)}), nn.CrossEntropyLoss()),
    ],
)
def test_a_job_that_is_described_wrongly_gets_a_step_that_works(build, loss):
    report = check_model(build(), loss=loss)
    (finding,) = loud(report)
    assert "not a fault of the job" in finding.message and "step=step" in finding.fix and not finding.samples
    assert "  def step(model, batch):\n" in str(report)
    assert check_model(build(), step=pasted(finding.fix, loss)).ok


def test_a_batch_without_a_target_gets_a_step_that_works():
    with pytest.raises(preflight.ConfigError) as raised:
        check_model(vae(), Samples(features), loss=vae_loss)
    assert check_model(vae(), Samples(features), step=pasted(str(raised.value), vae_loss)).ok


def test_a_gan_is_told_to_write_a_step():
    gan = nn.ModuleDict({"generator": nn.Linear(2, 8), "critic": nn.Linear(8, 1)})
    finding = only(check_model(gan, loss=nn.BCEWithLogitsLoss()), "forward-error")
    assert "not a fault of the job" in finding.message and "model['critic']" in finding.fix and not finding.samples


def test_a_target_of_the_wrong_shape_is_not_put_down_to_the_wiring():
    data = Samples(lambda index: (features(index), features(index, 5)))
    finding = only(check_model(nn.Linear(8, 8), data, loss=nn.BCEWithLogitsLoss()), "loss-mismatch")
    assert "def step" not in finding.fix


@pytest.mark.parametrize("draw", [random.random, random.SystemRandom().random])
def test_nan_from_a_random_transform_is_the_datas(draw):
    data = Samples(lambda index: (features(index) * (np.nan if draw() < 0.02 else 1), index % 3), 1000)
    finding = only(check_model(data=data), "sample-nonfinite")
    assert finding.field == "0" and "random draw" in finding.message and "learning rate" not in finding.fix


def test_nan_that_a_sample_always_holds_is_not_put_down_to_chance():
    finding = only(check_model(data=rarely(lambda index: (features(index) * np.nan, 0))), "sample-nonfinite")
    assert finding.samples == RARE and "random" not in finding.message


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), nn.CrossEntropyLoss(torch.ones(3)), F.nll_loss])
def test_float_class_labels_are_to_be_converted(shape, dtype, loss):
    data = Samples(lambda index: (features(index), torch.full(shape, row(index)[1], dtype=dtype)), 32)
    finding = only(check_model(data=data, loss=loss), "loss-mismatch")
    assert ".long()" in finding.fix and finding.field == "1"


def test_many_kinds_of_exception_are_not_called_one():
    kinds = [type(f"Kind{number}Error", (Exception,), {}) for number in range(70)]

    def read(index):
        if index < 140:
            raise kinds[index % 70]("bad")
        return row(index)

    report = check_data(Samples(read))
    rest = max(loud(report), key=lambda finding: finding.count)
    assert report.bad_samples() == list(range(140)) and "20 kinds of exception" in rest.message


@pytest.fixture
def broken_lines(tmp_path):
    lines = [json.dumps({"x": number}) for number in range(40)]
    lines[26] = '{"x": 26'
    (path := tmp_path / "rows.jsonl").write_text("\n".join(lines))
    return path


def test_a_broken_json_line_is_named(broken_lines):
    def rows():
        with broken_lines.open() as file:
            for line in file:
                yield json.loads(line)

    assert f"{broken_lines}:27" in only(check_data(Stream(rows), num_workers=0), "sample-error").fix


@pytest.mark.heavy
@pytest.mark.parametrize("streaming", [True, False])
def test_a_broken_json_line_that_a_library_reads_is_named(broken_lines, tmp_path, monkeypatch, streaming):
    pytest.importorskip("datasets")
    for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    dataset = {"_target_": "datasets.load_dataset", "path": "json", "data_files": str(broken_lines), "split": "train"}
    (finding,) = loud(preflight.run({"dataset": dataset | {"streaming": streaming}, "loader": {"num_workers": 0}}))
    assert f"{broken_lines}:27" in finding.fix and finding.source is None


class Pairs(Samples):
    """Opens the mask first, and returns it last."""

    def __init__(self, folder):
        super().__init__(count=24)
        self.masks, self.photos = ([folder / f"{index}{part}.png" for index in range(24)] for part in "ab")
        pixels = np.random.default_rng(0).integers(256, size=(24, 16, 16, 3), dtype=np.uint8)
        for index, photo in enumerate(pixels):
            Image.fromarray(photo[..., 0] % 3).save(self.masks[index])
            Image.fromarray(photo[..., 0] if index == 5 else photo).save(self.photos[index])

    def __getitem__(self, index):
        mask = np.array(Image.open(self.masks[index]))
        return np.array(Image.open(self.photos[index])), mask


def test_the_grey_image_is_named_and_not_its_mask(tmp_path):
    assert only(check_data(Pairs(tmp_path)), "sample-shape").files == {5: str(tmp_path / "5b.png")}


@pytest.mark.parametrize("bad", [[17], RARE])
def test_a_detectors_bad_label_is_blamed_on_the_labels(bad):
    def scene(index):
        labels = torch.tensor([1, 7 if index in bad else 2, 0])
        return features(index, 4 + index % 5, 8), {"boxes": features(index, 3, 8), "labels": labels}

    def step(model, batch):
        images, targets = batch
        labels = []
        for image, target in zip(images, targets, strict=True):
            matched = (target["boxes"] @ image.T).sum(1).argsort()
            labels.append(target["labels"][matched])
        return F.cross_entropy(model(torch.cat([image[:3] for image in images])), torch.cat(labels))

    data = loader(Samples(scene), collate_fn=lambda samples: tuple(zip(*samples, strict=True)), num_workers=0)
    finding = only(check_model(data=data, step=step), "index-range")
    assert finding.samples == bad and finding.field == "1.labels" and "field 0" not in finding.message


def test_without_workers_the_time_for_a_batch_to_come_leaves_out_the_step():
    def step(model, batch):
        time.sleep(0.05)
        return model(batch[0]).sum()

    slow = Samples(lambda index: time.sleep(0.01) or row(index), 48)
    report = check_model(data=loader(slow, batch_size=4, num_workers=0), step=step)
    (finding,) = (finding for finding in report.findings if finding.code == "input-bound")
    come, stepping, waits = map(float, re.findall(r"([\d.]+)(?: ms|%)", finding.message))
    assert waits == pytest.approx(100 * come / (come + stepping), abs=1)


def test_the_hook_speaks_of_its_own_arguments():
    norm = nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3), nn.Softmax(-1))
    text = str(for_hook(check_model(norm, Samples(count=33))))
    assert "no val_loader" in text and "drop_last=True" in text
    assert "checks." not in text and "val_dataset" not in text
