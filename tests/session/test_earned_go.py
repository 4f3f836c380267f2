"""GO needs the script's end, a crash counts wherever it is met, and what preflight causes is never the script's."""

import json
import socket

import pytest
from scripts import HEAD, STEPS, check_script, healthy, line_of, loop
from support import assert_clean, cli, skipped, write

pytestmark = pytest.mark.heavy

NETWORK = """
class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.aux = nn.Linear(8, 3), nn.Linear(9, 3)
        self.config, self.stages = argparse.Namespace(use_aux=False), nn.ModuleList([nn.Identity()] * 3)
        self.aux.requires_grad_(False)

    def forward(self, x, number=0):
        return {}

import argparse
use_aux = False
model = Network()
optimizer = torch.optim.SGD(model.body.parameters(), lr=0.1)
count = 0
"""
ENDLESS = """
class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            row = torch.randint(200, ())
            yield x[row], y[row]
    {}
train = DataLoader(Endless(), 16)
"""
STEP = "optimizer.zero_grad(); F.cross_entropy(model(inputs), targets).backward(); optimizer.step()"


def plan_of(report):
    return report.to_dict()["script"]


def assert_go(report, steps=STEPS):
    assert_clean(report)
    assert (report.verdict, plan_of(report)["steps"]) == ("go", steps), str(report)


def test_a_run_that_is_stopped_says_how_far_it_came_and_what_to_set(tmp_path):
    by_hand = "for inputs, targets in [(x[:16], y[:16])] * 100:"
    script = loop("for inputs, targets in train:", "for step in range(100):", "range(4)", "range(2 * 20)")
    script = script.replace("        optimizer.zero_grad()", "        time.sleep(0.05); optimizer.zero_grad()")
    report = check_script(tmp_path, script.replace("for epoch in", f"{by_hand} pass\nfor epoch in"), deadline_s=8)
    plan, text = plan_of(report), str(report)
    assert (report.verdict, plan["finished"], plan["planned_steps"]) == ("inconclusive", False, 4000)
    assert f"{plan['steps']} of 4,000 steps" in text and "raise checks.deadline_s" in text and "throughout" not in text


def test_max_steps_gives_an_end_to_a_script_that_has_none(tmp_path):
    script = HEAD + ENDLESS.format("") + f"for inputs, targets in train:\n    {STEP}\n"
    stopped = check_script(tmp_path, script, deadline_s=8)
    assert stopped.verdict == "inconclusive" and "checks.max_steps" in str(stopped)
    ended = check_script(tmp_path, script, max_steps=500, real_steps=3)
    assert_go(ended, 500)
    assert "to checks.max_steps" in str(ended)


@pytest.mark.parametrize("length", ["def __len__(self): return 160", ""], ids=["stated", "unstated"])
def test_an_epoch_that_never_ends_is_named(tmp_path, length):
    [finding] = check_script(tmp_path, loop(before=ENDLESS.format(length)), budget_s=8, real_steps=3).findings
    assert (finding.code, finding.severity) == ("dataset-length", "error")
    assert finding.source == line_of(tmp_path, "in train:") and line_of(tmp_path, "while True") in finding.message


def test_an_endless_stream_that_the_loop_leaves_is_run_past_its_length(tmp_path):
    before = ENDLESS.format("def __len__(self): return 160") + "count = 0"
    assert_go(
        check_script(tmp_path, loop(before=before, step="if (count := count + 1) % 25 == 0: break"), real_steps=3), 100
    )


@pytest.mark.parametrize(
    ("forward", "change", "step"),
    [
        ("self.aux(x) if number >= 37 else self.body(x)", "", 37),
        ("self.aux(x) if number % 30 == 0 and number else self.body(x)", "", 30),
        ("self.aux(x) if self.config.use_aux else self.body(x)", "model.config.use_aux = count >= 20", 20),
        ("self.aux(x) if use_aux else self.body(x)", "use_aux = count >= 20", 20),
        ("self.aux(x) if getattr(self, 'late', False) else self.body(x)", "if count == 20: model.late = True", 20),
        ("self.stages[number // 13](self.body(x))", "", 39),
    ],
    ids=["threshold", "every-so-often", "config", "global", "new-attribute", "index"],
)
def test_a_branch_that_a_plain_value_switches_on_is_run(tmp_path, forward, change, step):
    changes = "model(inputs), targets)", "model(inputs, count), targets)"
    script = loop(*changes, before=NETWORK.format(forward), step=f"count += 1\n{change}")
    [finding] = check_script(tmp_path, script, real_steps=3).findings
    assert (finding.severity, finding.step, finding.source) == ("error", step, line_of(tmp_path, forward))


def test_a_number_that_changes_at_every_step_leaves_the_steps_replayed(tmp_path):
    changes = "model(inputs), targets)", "model(inputs, count / 7), targets)", "16, shuffle", "1, shuffle"
    before = NETWORK.format("self.body(x) * (1 + 1e-4 * number * self.warmth)") + "model.warmth = 0.5"
    report = check_script(
        tmp_path, loop(*changes, before=before, step="count += 1; model.warmth *= 0.999"), real_steps=3
    )
    assert_go(report, 800)
    assert plan_of(report)["real_steps"] < 20


def test_whatever_reads_gradients_in_a_replayed_step_finds_them(tmp_path):
    before_the_step = """
        logits = model(inputs)
        logits.retain_grad()
        F.cross_entropy(logits, targets).backward()
        logits.grad.norm()
        nn.utils.clip_grad_value_(model.parameters(), 1.0)"""
    changes = "\n        loss = F.cross_entropy(model(inputs), targets)\n        loss.backward()", before_the_step
    cleared = "optimizer.zero_grad()", "optimizer.zero_grad(); assert model[0].weight.grad is None"
    after_it = "sum(each.grad.norm() for each in model.parameters())"
    assert_go(check_script(tmp_path, loop(*changes, *cleared, step=after_it), real_steps=3))


def test_an_optimizer_of_the_scripts_own_does_no_work_in_a_replayed_step(tmp_path):
    own = """
        class Signs(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for weight in (each for each in self.param_groups[0]["params"] if each.grad is not None):
                    assert not (weight.grad == 1e-6).all()
                    weight -= 0.01 * weight.grad.sign()
        optimizer = Signs(model.parameters(), {"lr": 0.01})
    """
    assert_go(check_script(tmp_path, loop(before=own), real_steps=3))


def guarded(script, handler, kind="Exception"):
    head, _, rest = script.partition("for epoch")
    body = "".join(f"    {line}\n" for line in f"for epoch{rest}".splitlines())
    return f"{head}try:\n{body}except {kind} as error:\n    {handler}\n"


@pytest.mark.parametrize("handler", ["print('failed:', error)", "import traceback; log = traceback.format_exc()"])
def test_a_crash_in_the_loop_that_is_only_logged_is_an_error(tmp_path, handler):
    [finding] = check_script(
        tmp_path, guarded(loop(validated="{'loss': 1}['los' if epoch else 'loss']"), handler)
    ).findings
    assert (finding.code, finding.step, finding.source) == ("script-error", 26, line_of(tmp_path, "'los'"))
    assert "catches" in finding.effect


def test_errors_that_a_script_handles_on_purpose_are_spared(tmp_path):
    skipping = """
        try:
            model(inputs[:, :7])
        except Exception as error:
            print("skipped", error)
    """
    script = guarded(loop(step=skipping, validated="if epoch == 2: [][0]"), "print('out of data')", "IndexError")
    assert_go(
        check_script(tmp_path, script + "try:\n    import not_installed\nexcept Exception: print('no export')"), 39
    )


def test_a_save_that_fails_in_an_executor_is_an_error_unless_it_is_handled(tmp_path):
    save = "import concurrent.futures as c; task = c.ThreadPoolExecutor().submit(torch.save, 1, 'no/folder/last.pt')"
    [finding] = check_script(tmp_path, loop(after=save)).findings
    assert finding.code == "checkpoint" and "another thread" in finding.effect
    monitor = "import threading; threading.Thread(target=lambda: open('/no/gpu'), daemon=True).start()"
    assert_go(check_script(tmp_path, loop(before=monitor, after=f"{save}\nprint(task.exception())")))


def test_under_hydra_a_failure_is_placed_at_the_line_that_raised(tmp_path):
    pytest.importorskip("hydra")
    head, _, rest = loop(after="config.epohcs").partition("for epoch")
    body = "".join(f"    {line}\n" for line in f"for epoch{rest}".splitlines())
    write(tmp_path, config_yaml="epochs: 4")
    script = f"{head}import hydra\n@hydra.main('.', 'config', version_base=None)\ndef main(config):\n{body}main()"
    [finding] = check_script(tmp_path, script, real_steps=3).findings
    assert finding.source == line_of(tmp_path, "epohcs") and "epohcs" in finding.message


def test_a_failure_of_preflights_own_in_the_loop_is_not_the_scripts(tmp_path):
    breaks = "if epoch: sys.modules['preflight._loop.updates'].parameters_of = None"
    write(tmp_path, train_py=guarded(loop(epoch=breaks), "print(error)"))
    done = cli("run", "--json", "report.json", "train.py", cwd=tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (done.returncode, report["verdict"], report["findings"]) == (3, "inconclusive", [])


def test_each_run_gets_what_was_piped_to_preflight(tmp_path):
    write(tmp_path, train_py=loop("range(4)", "range(int(input()))", after="raise ValueError(epoch)"))
    done = cli("run", "--set", "checks.real_steps=3", "train.py", cwd=tmp_path, input="2\n")
    assert done.returncode == 1 and "ValueError: 1" in done.stdout


def test_a_script_that_executes_itself_is_followed_and_another_program_is_not(tmp_path):
    again = "if 'AGAIN' not in os.environ: os.execvpe(sys.executable, ['python', *sys.argv], {'AGAIN': '1'})"
    assert_go(check_script(tmp_path, loop(before=again)))
    report = check_script(tmp_path, loop(after="os.execlp('true', 'true')"))
    assert (report.verdict, report.findings) == ("inconclusive", [])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_is_replayed_saved_and_resumed(tmp_path, workers):
    pytest.importorskip("torchdata")
    before = f"""
        from torchdata.stateful_dataloader import StatefulDataLoader
        train = StatefulDataLoader(train.dataset, 16, shuffle=True, num_workers={workers})
        count = 0
    """
    step = "if (count := count + 1) == 20: state = copy.deepcopy(train.state_dict())"
    after = "train.load_state_dict(state); assert [len(list(train)) for _ in 'ab'] == [6, 13]"
    report = check_script(tmp_path, loop(before=before, step=step, after=after), real_steps=3)
    assert_go(report)
    assert report.to_dict()["coverage"]["train"]["scanned"] == 200 and plan_of(report)["real_steps"] < 12


def test_a_loader_of_nodes_is_scanned(tmp_path):
    pytest.importorskip("torchdata")
    before = """
        import torchdata.nodes as nodes
        data = train.dataset
        batches = nodes.Batcher(nodes.SamplerWrapper(torch.utils.data.SequentialSampler(data)), 10)
        train = nodes.Loader(nodes.Prefetcher(nodes.Mapper(batches, lambda rows: data[rows]), 2))
    """
    assert_go(check_script(tmp_path, loop(before=before), real_steps=3), 80)
    [finding] = check_script(tmp_path, loop(before=before + "    x[155] = torch.nan"), real_steps=3).findings
    assert (finding.code, finding.samples) == ("sample-nonfinite", [15])


@pytest.mark.parametrize("first", [0, 150], ids=["at-once", "in-the-scan"])
def test_a_dataset_that_needs_a_closed_server_is_not_blamed(tmp_path, first):
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as database:
        address = database.getsockname()
        rows = f"""
            class Rows(TensorDataset):
                def __getitem__(self, index):
                    if index >= {first}:
                        __import__("socket").create_connection({address}).close()
                    return super().__getitem__(index)
            train = DataLoader(Rows(x[:200], y[:200]), 16, num_workers=1)
        """
        report = check_script(tmp_path, loop(before=rows), real_steps=3)
        assert (report.verdict, report.findings) == ("inconclusive", [])
        assert f"checks.connect: [127.0.0.1:{address[1]}]" in str(report)
        if first:
            assert_go(check_script(tmp_path, loop(before=rows), real_steps=3, connect=[f"localhost:{address[1]}"]))


def test_a_crash_in_the_set_up_that_is_only_logged_is_an_error(tmp_path):
    script = "def main():\n    open('missing.csv')\ntry:\n    main()\nexcept Exception as error:\n    print(error)"
    [finding] = check_script(tmp_path, script).findings
    assert (finding.code, finding.source) == ("script-error", "train.py:2")


def test_a_device_that_is_given_by_keyword_or_by_number_is_the_gpu(tmp_path):
    on_gpu = "model(inputs), targets)", "model(inputs.to(torch.device(0))), targets.cuda())", "in val)", "in [])"
    assert_go(check_script(tmp_path, loop(*on_gpu, before="model.to(device='cuda')"), device="cuda"))


@pytest.mark.parametrize(("handler", "verdict"), [("sys.exit()", "inconclusive"), ("print('not stored')", "go")])
def test_an_exit_for_a_closed_server_is_not_the_scripts_end(tmp_path, handler, verdict):
    with socket.create_server(("127.0.0.1", 0)) as database:
        store = f"try:\n    __import__('socket').create_connection({database.getsockname()})\nexcept OSError: {handler}"
        report = check_script(tmp_path, loop(after=store))
    assert (report.verdict, report.findings) == (verdict, [])


def test_a_pass_that_prepares_the_training_set_is_no_validation(tmp_path):
    prepare = """
        with torch.no_grad():
            reference = [model(inputs) for inputs, _ in DataLoader(TensorDataset(x[:200], y[:200]), 16)]
    """
    assert_go(check_script(tmp_path, loop(before=prepare)))
    leaking = check_script(tmp_path, loop("x[200:], y[200:]", "x[:200], y[:200]"))
    assert [finding.code for finding in leaking.findings] == ["split-leak"]


LONG_PASS = """
    with torch.no_grad():
        for _ in range(100):
            model(x[:2]), time.sleep(0.02)  # past the real steps' share of a 2 s budget
"""


def test_the_first_steps_are_computed_after_a_pass_that_was_replayed(tmp_path):
    report = check_script(tmp_path, loop(before=LONG_PASS), budget_s=2, deadline_s=600)
    assert_go(report)
    assert 3 <= plan_of(report)["real_steps"] < STEPS and "no backward was seen" not in str(report)


def test_such_a_step_that_is_not_finite_is_inconclusive(tmp_path):
    report = check_script(tmp_path, loop("lr=0.1", "lr=1e38", before=LONG_PASS), budget_s=2, deadline_s=600)
    assert (report.verdict, report.findings) == ("inconclusive", []) and "not finite" in str(report)


def test_epochs_in_which_no_batch_was_read_are_listed(tmp_path):
    """The first read of each epoch takes half of the time that such reads may have in all."""
    slow = """
    class Slow(TensorDataset):
        waits = False
        def __getitem__(self, index):
            time.sleep(2 * self.waits)
            self.waits = False
            return super().__getitem__(index)
    train = DataLoader(Slow(x[:200], y[:200]), 16, shuffle=True)
    """
    script = loop("range(4)", "range(8)", before=slow, epoch="train.dataset.waits = epoch > 0")
    report = check_script(tmp_path, script, budget_s=10, deadline_s=120, real_steps=3)
    assert report.ok and " of 8 epochs" in skipped(report)["later epochs"]
    assert "later epochs" not in skipped(healthy())
