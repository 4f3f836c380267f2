"""A loss that turns NaN in a script is put down to the rate, to a sample or to a random draw."""

import pytest
from scripts import check_script, loop

pytestmark = pytest.mark.heavy

REGRESSION = "F.cross_entropy(model(inputs), targets)", "F.mse_loss(model(inputs), inputs[:, :3])"
NO_DEAD_UNITS = "nn.ReLU()", "nn.LeakyReLU(0.5)"
RISING_RATE = 'optimizer.param_groups[0]["lr"] = 0.01 if epoch < 2 else 5.0'


def test_a_rate_that_is_too_large_is_named_with_its_step(tmp_path):
    [finding] = check_script(tmp_path, loop(*REGRESSION, *NO_DEAD_UNITS, epoch=RISING_RATE)).findings
    assert (finding.code, finding.epoch, finding.samples) == ("loss-nonfinite", 2, None)
    assert "Training diverges" in finding.message and "rate is 5 there" in finding.message


def test_the_real_steps_of_a_long_run_go_far_enough_to_find_it(tmp_path):
    slow = "model[0].forward = slowly(model[0].forward)"
    before = f"def slowly(call): return lambda x: time.sleep(0.05) or call(x)\n{slow}"
    script = loop(*REGRESSION, *NO_DEAD_UNITS, "range(4)", "range(200)", before=before, epoch=RISING_RATE)
    report = check_script(tmp_path, script)
    finding = next(each for each in report.findings if each.code == "loss-nonfinite")
    assert finding.epoch == 2 and report.to_dict()["script"]["planned_steps"] == 2600


def test_a_bad_sample_is_not_taken_for_divergence(tmp_path):
    [finding] = check_script(tmp_path, loop(before='x[77, 2] = float("nan")')).findings
    assert (finding.code, finding.samples) == ("sample-nonfinite", [77])


def test_a_rare_draw_blames_no_sample(tmp_path):
    augmented = """
        class Augmented(TensorDataset):
            is_unlucky = False
            def __getitem__(self, index):
                inputs, target = super().__getitem__(index)
                return inputs / (0 if self.is_unlucky and torch.rand(()) < 0.2 else 1), target
        train = DataLoader(Augmented(x[:200], y[:200]), 16, shuffle=True)
    """
    [finding] = check_script(tmp_path, loop(before=augmented, epoch="Augmented.is_unlucky = epoch == 3")).findings
    assert (finding.code, finding.samples, finding.epoch) == ("sample-nonfinite", None, 3)
    assert "random draw" in finding.message
