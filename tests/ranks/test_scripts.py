"""The ways in which a script comes by its ranks."""

import json

import pytest
from rank_scripts import STEPS, launched, spawning
from scripts import check_script, line_of, loop
from support import assert_clean, only, outcomes, skipped, torchrun, write

pytestmark = pytest.mark.heavy

SHARED_FILE = """
    if rank == 0:
        torch.save(model.state_dict(), "last.pt")
    dist.barrier()
    model.load_state_dict(torch.load("last.pt"))
"""


def test_under_torchrun_the_ranks_see_each_others_files_and_leave_none(tmp_path):
    write(tmp_path, train_py=launched(after=SHARED_FILE))
    options = "--json", "report.json", "--set", "checks.real_steps=3"
    done = torchrun("-m", "preflight", "run", *options, "train.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert not report["findings"] and report["script"]["finished"] and report["script"]["steps"] == STEPS
    assert {"code": "rank-mismatch", "outcome": "passed", "reason": None} in report["rules"]
    assert not (tmp_path / "last.pt").exists()


def test_under_torchrun_a_mismatch_fails_the_launcher(tmp_path):
    write(tmp_path, train_py=launched(after="if rank == 1: dist.barrier()"))
    done = torchrun("-m", "preflight", "run", "train.py", cwd=tmp_path)
    assert done.returncode != 0 and done.stdout.count("NO-GO") == 1
    assert "rank 0 ends without it, and rank 1 waits in barrier" in " ".join(done.stdout.split())


def test_world_size_starts_ranks_and_stands_gloo_in_for_nccl(tmp_path):
    placed = "model = DDP(model)", "torch.cuda.set_device(rank)\nmodel = DDP(model.cuda(), device_ids=[rank])"
    placed += "nn.ReLU()", "nn.SyncBatchNorm(16), nn.ReLU()"
    targets = "inputs), targets)", "inputs), targets.cuda())", "== targets", "== targets.cuda()"
    text = launched(*placed, *targets, backend="nccl", validated="dist.all_reduce(torch.tensor(right).cuda())")
    report = check_script(tmp_path, text, device="cuda", simulate="always", machine={"world_size": 2}, real_steps=3)
    assert_clean(report)
    assert outcomes(report)["rank-mismatch"] == "passed" and report.to_dict()["script"]["steps"] == STEPS
    memory = report.to_dict()["memory"]
    assert memory["ranks"] == 2 and memory["parts"]["communication"] == 4 * report.to_dict()["script"]["parameters"]


def test_a_failure_on_another_spawned_rank_is_named(tmp_path):
    report = check_script(tmp_path, spawning(method="spawn", validated="if rank == 1: print(optimizer.rate)"))
    finding = only(report, "script-error")
    assert "on rank 1" in finding.message and finding.source == line_of(tmp_path, "optimizer.rate")


def test_ranks_without_a_distributed_sampler_repeat_each_other(tmp_path):
    report = check_script(tmp_path, spawning("sampler=sampler", "shuffle=True"))
    assert "same samples" in only(report, "rank-uneven", "warning").message


def test_ranks_jump_in_step(tmp_path):
    text = spawning("16, sampler=sampler", "16, sampler=list(range(rank, 200, 2)) * 8_000", "range(4)", "range(3)")
    report = check_script(tmp_path, text, real_steps=3, budget_s=8)
    assert report.ok and outcomes(report)["rank-mismatch"] != "failed"
    script = report.to_dict()["script"]
    assert script["finished"] and script["steps"] == 150_000 and script["jumped_steps"]


def test_a_script_that_starts_no_group_is_said_to_have_run_alone(tmp_path):
    report = check_script(tmp_path, loop(), machine={"world_size": 2})
    assert_clean(report)
    assert "it started no process group" in skipped(report)["rank-mismatch"]


def test_a_spawned_rank_that_fails_before_it_joins_is_named_by_its_own_line(tmp_path):
    text = spawning().replace("    init_process_group(", "    rank.device\n    init_process_group(")
    finding = only(check_script(tmp_path, text), "script-error")
    assert "AttributeError" in finding.message and finding.source == line_of(tmp_path, "rank.device")


def test_a_parameter_without_a_gradient_stops_ddp(tmp_path):
    text = spawning("model = DDP(", "model.spare = nn.Parameter(torch.ones(3))\nmodel = DDP(")
    report = check_script(tmp_path, text)
    assert "find_unused_parameters" in only(report, "unused-parameters").fix and "module.spare" in str(report)


def test_processes_that_only_prepare_data_leave_the_report_to_the_script(tmp_path):
    before = "torch.multiprocessing.start_processes(lambda part: torch.save(x, f'{part}.pt'), start_method='fork')"
    report = check_script(tmp_path, loop(before=f"{before}\ntorch.load('0.pt')"))
    assert_clean(report)
    assert skipped(report).keys().isdisjoint({"scan", "step"}) and report.to_dict()["script"]["steps"] == 52
