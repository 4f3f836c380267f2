"""`ImageFolder`, and everything else where there is no OpenCV."""

import io
import os

import numpy as np
import pytest
from PIL import Image
from support import check_data, cli, only, write

from preflight.datasets import ImageFolder


def photo(kind="JPEG", **options):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(file, kind, **options)
    return file.getvalue()


def with_thumbnail(jpeg):
    segment = b"JFXX\0\x10" + photo()
    return jpeg[:2] + b"\xff\xe0" + (len(segment) + 2).to_bytes(2, "big") + segment + jpeg[2:]


def test_no_image_is_left_out_in_silence(tmp_path):
    files = {"a.jfif": photo(), "b.gif": photo("GIF"), "c.avif": b"avif", "d.HEIC": b"\0\0\0\x18ftypheic"}
    for name, content in (files | {"labels.txt": b"0"}).items():
        (tmp_path / name).write_bytes(content)
    images = ImageFolder(tmp_path, size=8)
    assert [os.path.basename(path) for path, _ in images.samples] == list(files)
    assert images[0][0].shape == (3, 8, 8)
    with pytest.raises(OSError, match="does not decode .HEIC files"):
        images[3]


def test_a_cut_jpeg_is_named_and_a_whole_one_is_not(tmp_path):
    whole = [photo(), photo(progressive=True), with_thumbnail(photo()), photo(restart_marker_rows=1)]
    contents = [*whole, photo() + b"a motion photo's video", *(jpeg[:-1000] for jpeg in whole)]
    for number, content in enumerate(contents):
        (tmp_path / f"{number}.jpg").write_bytes(content)
    finding = only(check_data(ImageFolder(tmp_path, size=8)), "sample-error")
    assert finding.samples == [5, 6, 7, 8] and "cut short" in finding.message


@pytest.fixture
def without_opencv(tmp_path):
    blocker = write(tmp_path / "blocked", cv2_py="raise ModuleNotFoundError(\"No module named 'cv2'\")")
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(blocker.parent), os.environ.get("PYTHONPATH", "")])}


@pytest.mark.heavy
def test_without_opencv_only_the_pictures_are_missing(tmp_path, without_opencv):
    pipeline = """
        import torch
        import preflight.datasets

        def images():
            return [torch.rand(3, 16, 17 if index == 5 else 16) for index in range(32)]
    """
    job = write(
        tmp_path, pipeline_py=pipeline, job_yaml="dataset: {_target_: pipeline.py:images}\nloader: {batch_size: 4}"
    )
    done = cli("run", job, "--html", tmp_path / "page.html", env=without_opencv)
    page = (tmp_path / "page.html").read_text()
    assert done.returncode == 1 and "sample-shape" in page and "needs OpenCV" in page and "<img" not in page
    done = cli("show", job, 5, "--image", tmp_path / "sample.png", env=without_opencv)
    assert done.returncode == 2 and "--image needs OpenCV" in done.stderr


@pytest.mark.heavy
def test_without_opencv_an_image_folder_says_what_to_install(tmp_path, without_opencv):
    job = write(tmp_path, job_yaml="dataset: {_target_: preflight.datasets.ImageFolder, root: .}")
    done = cli("run", job, env=without_opencv)
    assert done.returncode == 1 and "ImageFolder needs OpenCV" in done.stdout
