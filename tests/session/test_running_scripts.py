"""`preflight run train.py`, as a user types it."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest
from scripts import STEPS, check_script, healthy, loop
from support import assert_clean, cli, write

from preflight._report import html

pytestmark = pytest.mark.heavy

SAVE = 'torch.save(model.state_dict(), "best.pt")'
BAD_LABEL = "y[137] = 3"


def run(folder, *words):
    done = cli("run", "--json", folder.parent / f"{folder.name}.json", *words, cwd=folder)
    return done, json.loads((folder.parent / f"{folder.name}.json").read_text())


def test_a_small_job_runs_whole_and_its_plan_is_given():
    script = healthy().to_dict()["script"]
    assert (script["finished"], script["steps"], script["real_steps"], script["epochs"]) == (True, STEPS, STEPS, 4)
    assert (script["parameters"], script["trained_parameters"], script["validations"]) == (195, 195, [13, 26, 39, 52])
    assert healthy().to_dict()["coverage"]["train"] == {"scanned": 200, "stepped": 200, "total": 200}


def test_the_page_plots_the_rate_and_marks_validations():
    page = html.page(healthy())
    assert '<polyline points="0.0,0.00 ' in page and '<line x1="25.0"' in page


@pytest.mark.parametrize("writes", ["auto", "redirect"])
def test_it_sees_its_own_writes_and_nobody_else_does(tmp_path, writes):
    after = 'model.load_state_dict(torch.load("best.pt")); os.remove("notes.txt"); print("secret" + "s")'
    write(tmp_path, train_py=loop(validated=SAVE, after=after), best_pt="weights", notes_txt="notes")
    done, report = run(tmp_path, "--set", f"checks.writes={writes}", "--set", "checks.real_steps=3", "train.py")
    assert (done.returncode, report["script"]["finished"], report["script"]["checkpoint_count"]) == (0, True, 4)
    assert [each["path"] for each in report["script"]["writes"]] == ["best.pt"]
    assert (tmp_path / "best.pt").read_text() == "weights" and (tmp_path / "notes.txt").exists()
    assert "secrets" not in done.stdout + done.stderr


def test_a_module_gets_all_that_follows_it_and_its_last_lines_are_shown(tmp_path):
    write(tmp_path / "project", train_py=loop(after="print('got', sys.argv[1:]); sys.exit(7)"))
    done, report = run(tmp_path, "-m", "project.train", "--full", "seed=1")
    assert (done.returncode, [each["code"] for each in report["findings"]]) == (1, ["script-error"])
    assert "got ['--full', 'seed=1']" in done.stdout


@pytest.mark.parametrize("can_fork", [True, False])
def test_a_rare_bad_sample_is_named_though_no_real_step_meets_it(tmp_path, can_fork):
    as_on_a_gpu = "" if can_fork else "torch.cuda.is_initialized = lambda: True"
    script = loop("shuffle=True", "shuffle=False", before=f"{BAD_LABEL}\n{as_on_a_gpu}")
    [finding] = check_script(tmp_path, script, real_steps=3).findings
    assert (finding.code, finding.samples, finding.field) == ("index-range", [137], "1")


def test_a_run_too_long_to_replay_has_its_epochs_shortened(tmp_path):
    script = loop("range(4)", "range(6)", "16, shuffle", "1, shuffle", step="time.sleep(0.05)", after=SAVE)
    report = check_script(tmp_path, script, budget_s=30, real_steps=3)
    plan = report.to_dict()["script"]
    assert (plan["finished"], plan["steps"], plan["checkpoint_count"]) == (True, 1200, 1) and plan["jumped_steps"]
    assert "jumped" in str(report)


def test_a_script_that_holds_the_hook_is_checked_once(tmp_path):
    report = check_script(
        tmp_path, loop(before="import preflight; preflight.check(model, train, loss=lambda *_: 1 / 0)")
    )
    assert_clean(report)
    assert report.to_dict()["script"]["steps"] == STEPS


def test_a_script_with_no_loader_and_no_optimizer(tmp_path):
    script = """
        import torch
        model = torch.nn.Linear(4, 1)
        for step in range(300):
            model(torch.randn(8, 4)).pow(2).mean().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.01 * weight.grad
                    weight.grad = None
    """
    report = check_script(tmp_path, script, real_steps=3)
    assert_clean(report)
    assert (report.verdict, report.to_dict()["script"]["steps"]) == ("go", 300)


def test_show_and_bench_take_a_script(tmp_path):
    write(tmp_path, train_py=loop(before="y[5] = int(sys.argv[1])", validated=SAVE))
    shown = cli("show", "train.py", "5", "--", "2", cwd=tmp_path)
    assert shown.returncode == 0 and "float32[8]" in shown.stdout
    timed = cli("bench", "--set", "checks.budget_s=3", "train.py", "2", cwd=tmp_path)
    assert timed.returncode == 0 and "samples/s" in timed.stdout
    assert not (tmp_path / "best.pt").exists()


def test_a_kill_in_mid_run_leaves_no_file_and_no_process(tmp_path):
    (job := tmp_path / "job").mkdir()
    write(job, train_py=loop(validated=f'{SAVE}; open("kept/here", "w").close()', step="time.sleep(600 * epoch)"))
    command = [sys.executable, "-m", "preflight", "run", "--set", "checks.keep=[kept]", "train.py"]
    with subprocess.Popen(command, cwd=job, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not (job / "kept" / "here").exists():
            assert process.poll() is None
            time.sleep(0.1)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGKILL)
    _, left = psutil.wait_procs(family, timeout=60)
    assert not [each for each in left if each.status() != psutil.STATUS_ZOMBIE]
    assert not (job / "best.pt").exists()


def test_a_short_batch_is_judged_where_the_loop_meets_it(tmp_path):
    first_is_drawn = """
        for number, (inputs, _) in enumerate(val):
            with torch.no_grad():
                outputs = model(inputs)
            if number == 0:
                outputs.view(16, 3)
    """
    assert_clean(check_script(tmp_path, loop("right = sum", "(right := 0) and sum", validated=first_is_drawn)))


def test_checkpoints_that_are_hollow_to_save_time_still_load(tmp_path):
    save = 'torch.save({"epoch": epoch, "large": torch.ones(2**22)}, "last.pt"); time.sleep(0.2 * is_whole())'
    before = 'def is_whole(): return bool(torch.load("last.pt")["large"].any())'
    after = 'last = torch.load("last.pt"); sys.exit(last["epoch"] != 399 or len(last["large"]) != 2**22)'
    report = check_script(
        tmp_path, loop("range(4)", "range(400)", before=before, validated=save, after=after), real_steps=3
    )
    assert report.to_dict()["script"]["finished"] and report.to_dict()["script"]["written_bytes"] > 2**24


def test_a_long_stream_that_is_cut_says_so(tmp_path):
    endless = """
        class Endless(torch.utils.data.IterableDataset):
            def __iter__(self):
                for _ in range(10**12):
                    yield torch.randn(8), 1
        train = DataLoader(Endless(), 16)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.001, total_iters=10**7)
    """
    report = check_script(tmp_path, loop(before=endless, step="warm_up.step()"), budget_s=10, real_steps=3)
    assert "lr-schedule" not in [finding.code for finding in report.findings]
    assert "and not to the" in str(report) and report.to_dict()["script"]["projected_s"] is None


def test_a_doubtful_loss_is_seen_in_a_script(tmp_path):
    [finding] = check_script(tmp_path, loop("nn.Linear(16, 3))", "nn.Linear(16, 3), nn.Softmax(1))")).findings
    assert (finding.code, finding.module) == ("loss-mismatch", "4")


def test_a_missing_folder_is_the_scripts_fault_though_a_score_leads_there(tmp_path):
    save = """
        if right > 0:
            with open("runs/best.pt", "wb") as file:
                torch.save(model, file)
    """
    [finding] = check_script(tmp_path, loop(validated=save), real_steps=3).findings
    assert (finding.severity, finding.step) == ("error", 13) and "runs/best.pt" in finding.message


def test_a_script_that_cannot_be_taken_to_its_first_step_is_inconclusive(tmp_path):
    report = check_script(tmp_path, loop("optimizer.zero_grad()", "input()"))
    assert report.verdict == "inconclusive"


def test_a_large_loss_is_replayed_under_the_simulated_gpu(tmp_path):
    on_gpu = "F.cross_entropy(model(inputs), targets)", "F.cross_entropy(model(inputs.cuda()), targets.cuda())"
    script = loop(*on_gpu, "nn.Linear(16, 3))", "nn.Linear(16, 4096)).cuda()", "in val)", "in [])")
    assert check_script(tmp_path, script, device="cuda", real_steps=3).to_dict()["script"]["finished"]


def test_a_script_that_stays_on_the_cpu_needs_no_gpu_memory(tmp_path):
    report = check_script(tmp_path, loop(), device="cuda", machine={"gpu_memory_gib": 0.001})
    assert_clean(report)
