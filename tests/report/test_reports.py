import html.parser
import os
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
import torch
from support import Samples, check_data, loader

from preflight._report import html as page
from preflight._report import junit
from preflight._rules.catalogue import FILES as RULES

MARKUP = (
    """<img src=x onerror="document.title='taken'"><script>document.title='taken'</script>]]>{{7*7}}[bold]\x1b[2J\0"""
)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "<b id=taken>.png"
    file.touch()

    def sample(index):
        if index == 3:
            file.read_bytes()
            raise ValueError(MARKUP + "\udce9")
        image = torch.rand(3, 12, 12) * (255 if index == 9 else 1)
        return {"image": image, MARKUP: index % 4, "words": "a" * (index % 7)}

    return check_data(Samples(sample, 64), {"val_loader": loader(Samples(sample, 2))})


class Elements(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.skipif(not shutil.which("chromium") and not os.environ.get("CI"), reason="chromium is not installed")
def test_in_a_browser_users_text_stays_text_and_nothing_is_fetched(report, tmp_path):
    (tmp_path / "page.html").write_text(page.page(report, "<i id=taken>.yaml"), encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = ["chromium", *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    dom = Elements(subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout)
    assert "preflight: NO-GO" in dom.text and "<b id=taken>.png" in dom.text and "<script>" in dom.text
    assert not any(tag in ("script", "link") or "id" in attributes for tag, attributes in dom.tags)
    pictures = [attributes for tag, attributes in dom.tags if tag == "img"]
    assert len(pictures) == 3 and pictures[0]["alt"] == "sample 9"
    assert all(picture["src"].startswith("data:image/png") for picture in pictures)
    histograms = {attributes["aria-label"] for tag, attributes in dom.tags if tag == "svg"}
    assert histograms == {"histogram of lengths", "histogram of values"}


def test_a_notebook_shows_the_same_page(report):
    [(tag, attributes)] = Elements(report._repr_html_()).tags
    assert tag == "iframe" and attributes["srcdoc"] == page.page(report)


def test_junit_has_a_case_for_each_rule_and_passes_only_those_that_ran(report):
    suite = ElementTree.fromstring(junit.document(report, MARKUP).encode()).find("testsuite")
    cases = {case.get("name"): [part.tag for part in case] for case in suite.iter("testcase")}
    assert cases.keys() == RULES.keys() and (suite.get("tests"), suite.get("failures")) == (str(len(RULES)), "1")
    assert [cases[code] for code in ("sample-error", "sample-range", "index-range", "sample-shape")] == [
        ["failure"],
        ["system-out"],
        ["skipped"],
        [],
    ]
    assert "<script>" in suite.find("*/failure").get("message")


def test_the_terminal_gets_no_control_character(report):
    text = str(report)
    assert "[bold]" in text and "\x1b" not in text and "\0" not in text and text.encode()


def test_junit_classnames_differ_between_configs(report):
    first, second = (
        {case.get("classname") for case in ElementTree.fromstring(junit.document(report, config)).iter("testcase")}
        for config in ("vision/job.yaml", "text/job.yaml")
    )
    assert first and second and first.isdisjoint(second)
