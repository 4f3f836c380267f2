import os
import subprocess
import sys

import pytest
from support import ROOT, cli, only, write

import preflight
from preflight._sources.config.load import load

PIPELINE = """
    class Rows:
        def __init__(self, count=20, scale=1.0):
            self.count = count
        def __len__(self):
            return self.count
        def __getitem__(self, index):
            return float(index)
"""
DATASET = "dataset: {_target_: pipeline.py:Rows}\n"
DEEP_REFERENCE = "${" * 500 + "a" + "}" * 500


def mistakes(folder, text, *overrides):
    with pytest.raises(preflight.ConfigError) as raised:
        load(write(folder, pipeline_py=PIPELINE, job_yaml=text), overrides)
    return str(raised.value)


def test_every_mistake_comes_at_once_with_its_line_and_the_nearest_name(tmp_path):
    text = "dataset: {_target_: pipeline.py:Rows, cont: 3}\nloader:\n  batchsize: 4\n  num_workers: -1\ndevice: gpu\n"
    message = mistakes(tmp_path, text + "model: {_target_: pipeline.py:Row}\n")
    for part in ("3 mistakes", ":3: loader.batchsize", "mean batch_size?", ":4: loader.num_workers", "mean cuda?"):
        assert part in message


def test_every_wrong_target_and_argument_comes_at_once_when_the_keys_are_right(tmp_path):
    text = "dataset: {_target_: pipeline.py:Rows, cont: 3}\nmodel: {_target_: pipeline.py:Row}\n"
    with pytest.raises(preflight.ConfigError) as raised:
        preflight.run(write(tmp_path, pipeline_py=PIPELINE, job_yaml=text))
    for part in ("2 mistakes", ":1: dataset.cont", "mean count?", ":2: model", "mean Rows?"):
        assert part in str(raised.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "dataset"),
        ("- 1", "mapping"),
        ("dataset:\n  _target_:\N{NO-BREAK SPACE}a.b\n  count: 1", "no-break spaces"),
        ("dataset: {a: 1", "job.yaml:1"),
        (DATASET + "seed: 1\nseed: 2", "job.yaml:3"),
        ("dataset: !!python/object/apply:os.getcwd []", "tags"),
        (DATASET + "seed: ${vars.sed}\nvars: {seed: 1}", "mean vars.seed?"),
        (DATASET + "vars: {a: '${vars.b}', b: '${vars.a}'}", "vars.a"),
        (DATASET + "checks: {ignore: [sample-rnage]}", "mean sample-range?"),
        (DATASET + "loss: torch.nn.MSELoss", "needs a model"),
        ("dataset: {_target_: pipeline.py:Rows, count: '???'}", "dataset.count"),
        pytest.param("#" * 2**20 + "\n" + DATASET, "1 MiB", id="large"),
        pytest.param("vars: " + "[" * 5000 + "]" * 5000, "nest", id="deep"),
        pytest.param(
            DATASET + "vars:\n  a0: xx\n" + "".join(f"  a{n + 1}: ${{vars.a{n}}}${{vars.a{n}}}\n" for n in range(40)),
            "expand",
            id="references",
        ),
        pytest.param(
            DATASET + "vars:\n  a0: &a0 [1]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30)),
            "aliases expand",
            id="aliases",
        ),
        pytest.param(f"a: &a {'x' * 2**18}\nb: [*a, *a, *a, *a]", "aliases expand", id="aliases of text"),
        pytest.param("vars: &a [*a]", "*a is inside", id="alias of itself"),
        pytest.param(
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(60)), "nests", id="deep aliases"
        ),
        pytest.param(f"seed: '{DEEP_REFERENCE}'", "job.yaml:1: a ${...} nests", id="deep reference"),
        pytest.param("seed: '${oc.select:a," + "[" * 500 + "]" * 500 + "}'", "nests", id="deep argument"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, text, words):
    assert words in mistakes(tmp_path, text)


def test_a_wrong_override_is_blamed_on_the_command_line(tmp_path):
    assert "command line: seed" in mistakes(tmp_path, DATASET, "seed=x")


def test_overrides_and_mappings_have_the_same_limits(tmp_path):
    assert "nests" in mistakes(tmp_path, DATASET, f"seed={DEEP_REFERENCE}")
    doubling = [1]
    for _ in range(30):
        doubling = [doubling, doubling]
    for value, words in ((doubling, "more than 20,000 values"), (DEEP_REFERENCE, "nests")):
        with pytest.raises(preflight.ConfigError, match=words):
            preflight.run({"vars": {"a": value}})


def test_a_few_aliases_and_nested_references_are_read(tmp_path):
    text = "vars: {a: &a {b: 7}, c: *a, d: {<<: *a}, which: d}\nseed: ${vars.${vars.which}.b}\n"
    assert load(write(tmp_path, pipeline_py=PIPELINE, job_yaml=DATASET + text)).settings.seed == 7


def test_a_file_as_people_save_it(tmp_path):
    clean = write(tmp_path, job_yaml="dataset: {_target_: pipeline.py:Rows, scale: 0.001}\ndevice: cpu\n")
    (folder := tmp_path / "données d'été").mkdir()
    text = "\ufeffdataset:\r\n  _target_: pipeline.py:Rows\r\n  scale: 1e-3\r\ndevice: CPU\r\nchecks:\r\nloader:\r\n"
    (saved := folder / "my job.yaml").write_bytes(text.encode())
    first, second = load(clean), load(saved)
    assert first.settings == second.settings and first.parts["dataset"].kwargs == second.parts["dataset"].kwargs


def test_references_share_one_object_and_read_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("JOB_SEED", "7")
    text = DATASET + "loader: {sampler: {_target_: a.b, data: '${dataset}'}}\nseed: ${oc.env:JOB_SEED}"
    config = load(write(tmp_path, job_yaml=text))
    assert config.parts["loader"]["sampler"].kwargs["data"] is config.parts["dataset"] and config.settings.seed == 7


@pytest.mark.parametrize("arguments", [["--help"], ["rules"], ["run", "job.yaml"]])
def test_help_and_mistakes_answer_without_torch(tmp_path, arguments):
    write(tmp_path, torch_py="raise SystemExit(99)", job_yaml=DATASET + "sede: 1")
    done = cli(*arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])})
    assert done.returncode == (2 if "run" in arguments else 0) and "Traceback" not in done.stderr


@pytest.mark.heavy
def test_two_runs_each_get_their_own_pipeline_and_leave_the_folder(tmp_path):
    here = os.getcwd()
    first = preflight.run(write(tmp_path / "é a", pipeline_py=PIPELINE, job_yaml=DATASET))
    second = preflight.run(write(tmp_path / "b", pipeline_py=PIPELINE.replace("20", "0"), job_yaml=DATASET))
    assert first.ok and first.complete and only(second, "dataset-length") and os.getcwd() == here


@pytest.mark.heavy
def test_a_mapping_is_a_config_and_a_broken_model_does_not_hide_the_data():
    dataset = {"_target_": f"{ROOT}/configs/pipeline.py:WideMasks", "count": 500}
    report = preflight.run({"dataset": dataset, "model": {"_target_": "torch.nn.Linear", "_args_": [-1, 2]}})
    assert {f.code for f in report.findings if f.severity == "error"} == {"build-failed", "sample-shape"}


@pytest.mark.heavy
def test_a_target_that_does_not_exist(tmp_path):
    done = cli("run", write(tmp_path, job_yaml="dataset: {_target_: torch.utils.data.TensorDatset}"))
    assert done.returncode == 2 and "mean TensorDataset?" in done.stderr and "Traceback" not in done.stderr


def test_importing_preflight_does_not_import_torch():
    assert (
        subprocess.run([sys.executable, "-c", "import sys, preflight; sys.exit('torch' in sys.modules)"]).returncode
        == 0
    )
