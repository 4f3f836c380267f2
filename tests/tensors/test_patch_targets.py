import inspect
import pkgutil
import subprocess
import sys

import pytest
import torch
from scripts import loop
from support import check_model

from preflight._rules import catalogue
from preflight._tensors.patch_targets import BY_RULE, ESSENTIAL, WHERE_PRESENT, why_unpatched

TARGETS = (*ESSENTIAL, *(target for targets in BY_RULE.values() for target in targets))


def test_the_installed_torch_has_every_target():
    assert why_unpatched((*TARGETS, *WHERE_PRESENT)) is None
    assert BY_RULE.keys() <= set(catalogue.FILES)


def is_listed(owner, name):
    if owner in map(pkgutil.resolve_name, WHERE_PRESENT):
        return True
    named = [target for target in TARGETS if target.endswith((f".{name}", f":{name}"))]
    owners = [pkgutil.resolve_name(target.removesuffix(name)[:-1]) for target in named]
    return any(each in getattr(owner, "__mro__", [owner]) for each in owners)


def print_unlisted_patches():
    """Run a script and a hook on the simulated GPU. It needs a process of its own."""
    from preflight._device.simulated import SimulatedGpu
    from preflight._engine.judge import all_rules
    from preflight._loop.rank import Rank
    from preflight._loop.replay_policy import RunSpec
    from preflight._loop.run import Run
    from preflight._system import patch

    def note(owner, name, value):
        module = owner.__name__ if inspect.ismodule(owner) else getattr(owner, "__module__", "")
        if (inspect.ismodule(owner) or inspect.isclass(owner)) and module.partition(".")[0] == "torch":
            print("listed" if is_listed(owner, name) else f"unlisted: {owner} {name}")
        setattr(owner, name, value)

    patch.setattr = note
    check_model(device="cuda", simulate="always", workers=0, machine={"gpu_memory_gib": 1})
    run = Run(SimulatedGpu("cuda"), RunSpec(600, 600, real_steps=3))
    run.callbacks += [watcher(run) for rule in all_rules() for watcher in rule.watchers]
    assert run.run(lambda: exec(loop(), {})).is_finished
    Rank(run, None).join(0, 1, None)


@pytest.mark.heavy
def test_every_attribute_of_torch_that_is_patched_is_listed():
    code = f"import runpy, sys; sys.path[:] = {sys.path}; runpy.run_path({__file__!r})['print_unlisted_patches']()"
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert "listed" in lines and not {line for line in lines if line.startswith("unlisted")}


def test_a_target_that_is_gone_skips_its_rule_and_says_so(monkeypatch):
    monkeypatch.delattr(torch.nn.utils.clip_grad, "_clip_grads_with_norm_")
    report = check_model()
    [entry] = [each for each in report.to_dict()["rules"] if each["code"] == "update-order"]
    assert report.ok and entry["outcome"] == "skipped"
    assert f"torch {torch.__version__} has no torch.nn.utils.clip_grad._clip_grads_with_norm_" in entry["reason"]


@pytest.mark.filterwarnings("ignore:preflight's check was inconclusive")
def test_an_essential_target_that_is_gone_is_not_the_users_fault(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_engine_run_backward")
    report = check_model()
    assert (report.verdict, report.findings) == ("inconclusive", []) and "_engine_run_backward" in str(report)
