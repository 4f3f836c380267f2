"""A step that trains two networks itself gets every check on both."""

import pytest
import torch
from support import RARE, Net, Samples, assert_clean, check_model, features, only, rarely, write
from torch import nn
from torch.nn import functional as F

import preflight
from preflight._session import shield

SIMULATED = {"device": "cuda", "simulate": "always"}


def plain_critic(width=8):
    return Net(lambda net, x: net.out(net.up(x).relu()), up=nn.Linear(3, width), out=nn.Linear(width, 1))


def gan_step(generator, critic, optimizers, batch):
    fake = generator(batch[0])
    optimizers[1].zero_grad()
    F.softplus(critic(fake.detach())).mean().backward()
    optimizers[1].step()
    optimizers[0].zero_grad()
    loss = F.softplus(-critic(fake)).mean()
    loss.backward()
    optimizers[0].step()
    return loss.detach()


@pytest.fixture(params=["critic", "1"], ids=["closure", "list"])
def name(request):
    """The second network's, which is only in the step's closure or in a ModuleList with the first."""
    return request.param


def check_gan(name, critic, **options):
    generator = Net()
    optimizers = [torch.optim.Adam(each.parameters()) for each in (generator, critic)]
    if name == "1":
        both = nn.ModuleList([generator, critic])
        return check_model(both, step=lambda m, batch: gan_step(*m, optimizers, batch), optimizer=optimizers, **options)
    return check_model(
        generator, step=lambda m, batch: gan_step(m, critic, optimizers, batch), optimizer=None, **options
    )


@pytest.mark.parametrize("options", [{}, SIMULATED], ids=["cpu", "simulated"])
def test_a_healthy_pair_is_clean(name, options, tmp_path):
    report = check_gan(name, plain_critic(), output_dir=tmp_path, **options)
    assert_clean(report)
    assert not {"optimizer", "backward", "checkpoint"} & {entry["check"] for entry in report.to_dict()["skipped"]}


def test_a_gradient_that_is_not_finite_only_in_the_second(name):
    critic = Net(lambda net, x: net.out(x) + (net.out.bias * 0).sqrt(), out=nn.Linear(3, 1))
    finding = only(check_gan(name, critic), "loss-nonfinite")
    assert "gradient of sqrt" in finding.message and finding.module == name


def test_an_unused_layer_of_the_second(name):
    critic = plain_critic()
    critic.spare = nn.Linear(3, 3)
    assert only(check_gan(name, critic), "unused-parameters", "warning").module == f"{name}.spare"


def test_a_network_that_is_stepped_and_never_gets_a_gradient():
    critic, head = plain_critic(), nn.Linear(3, 1)
    optimizer = torch.optim.Adam(critic.parameters())

    def step(model, batch):
        output = model(batch[0])
        F.mse_loss(head(output), critic(output).detach()).backward()
        optimizer.step()

    assert only(check_model(step=step), "unused-parameters", "warning").module == "critic"


def test_a_failing_layer_of_the_second_is_named(name):
    critic = Net(lambda net, x: net.out(x), out=nn.Linear(5, 1))
    assert only(check_gan(name, critic), "input-shape").module == f"{name}.out"


def test_a_rare_sample_is_still_named(name):
    report = check_gan(name, plain_critic(), data=rarely(lambda i: (features(i) * torch.nan, 0)))
    assert report.bad_samples() == RARE


def test_the_estimate_holds_the_second_and_its_optimizer(name):
    critic = plain_critic(2**16)
    report = check_gan(name, critic, machine={"gpu_memory_gib": 8}, **SIMULATED)
    parts, weights = report.to_dict()["memory"]["parts"], sum(each.nbytes for each in critic.parameters())
    assert parts["parameters"] == pytest.approx(weights, rel=0.01)
    assert parts["optimizer_state"] == pytest.approx(2 * weights, rel=0.01)


@pytest.mark.parametrize("in_place", [False, True])
def test_no_finding_comes_from_drift(monkeypatch, in_place):
    if in_place:
        monkeypatch.setattr(shield, "can_fork", lambda _: False)
    # Each update moves the bias by one, which overflows after nine, and the schedule ends after five.
    critic = Net(lambda net, x: net.out(x) + 0 * (-10 * net.out.bias).exp(), out=nn.Linear(3, 1))
    optimizer = torch.optim.SGD(critic.parameters(), lr=1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, 5, div_factor=1, final_div_factor=1)
    bias = critic.out.bias.item()

    def step(model, batch):
        output = model(batch[0])
        critic(output.detach()).mean().backward()
        optimizer.step()
        schedule.step()
        return F.cross_entropy(output, batch[1])

    report = check_model(data=Samples(count=480), step=step)
    assert_clean(report)
    assert report.to_dict()["coverage"]["train"]["stepped"] == 480
    assert (critic.out.bias.item(), schedule.last_epoch) == (bias, 0)


def test_weights_that_the_steps_own_update_ruins_are_found():
    critic = plain_critic()
    optimizer = torch.optim.SGD(critic.parameters(), lr=torch.inf)

    def step(model, batch):
        output = model(batch[0])
        critic(output.detach()).mean().backward()
        optimizer.step()
        return F.cross_entropy(output, batch[1])

    assert "a weight is not finite" in only(check_model(step=step), "loss-nonfinite").message


def test_a_teacher_and_a_critic_whose_turn_has_not_come_are_spared():
    teacher, critic, steps = Net(fc=nn.Linear(3, 3)).eval(), plain_critic(), 0
    optimizer = torch.optim.Adam(critic.parameters())

    def step(model, batch):
        assert not teacher.training
        output = model(batch[0])
        if steps > 10_000:
            critic(output.detach()).mean().backward()
            optimizer.step()
        return F.cross_entropy(teacher(output), batch[1])

    report = check_model(step=step)
    assert_clean(report)
    assert "unused-parameters" not in {finding.code for finding in report.findings}


@pytest.mark.heavy
def test_a_configs_step_that_holds_a_network(tmp_path):
    pipeline = """
        import torch
        def data():
            return torch.utils.data.TensorDataset(torch.randn(32, 4))
        class Step:
            def __init__(self):
                self.critic = torch.nn.ModuleDict({"used": torch.nn.Linear(2, 1), "spare": torch.nn.Linear(2, 1)})
                self.optimizer = torch.optim.Adam(self.critic.parameters())
            def __call__(self, model, batch):
                fake = model(batch[0])
                self.critic["used"](fake.detach()).mean().backward()
                self.optimizer.step()
                return -self.critic["used"](fake).mean()
        """
    config = """
        dataset: {_target_: 'pipeline.py:data'}
        model: {_target_: torch.nn.Linear, in_features: 4, out_features: 2}
        step: {_target_: 'pipeline.py:Step'}
        optimizer: {_target_: torch.optim.Adam}
        device: cpu
        """
    report = preflight.run(write(tmp_path, pipeline_py=pipeline, job_yaml=config))
    assert only(report, "unused-parameters", "warning").module == "critic.spare"
