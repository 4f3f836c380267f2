import pytest
from support import cli, write

from preflight._core.gpus import GPUS, gpu_named


@pytest.mark.parametrize("typed", ["a100-80gb", "A100-80GB", "A100 80GB", "a100_80gb"])
def test_a_name_is_taken_as_people_type_it(typed):
    assert gpu_named(typed).name == "a100-80gb"


def test_a_name_that_could_be_several_lists_them():
    with pytest.raises(ValueError, match="a100-40gb or a100-80gb"):
        gpu_named("a100")


def test_the_command_lists_every_gpu_with_its_memory():
    rows = {line.split()[0]: line for line in cli("gpus").stdout.splitlines() if line}
    assert all(f"{gpu.memory_gib:.1f}" in rows[gpu.name] for gpu in GPUS)


def test_an_unknown_gpu_is_refused_before_the_script_runs(tmp_path):
    done = cli("run", "--gpu", "h10", write(tmp_path, train_py="print('ran')"))
    assert done.returncode == 2 and "h100" in done.stderr and "Traceback" not in done.stderr and not done.stdout
