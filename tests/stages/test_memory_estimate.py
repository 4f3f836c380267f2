"""The estimate beside real runs, what it says would fit, and models that are built from their config file alone."""

import json

import pytest
import torch
from support import Net, Samples, check_model, features, loader, only, skipped, write
from torch import nn

import preflight
from benchmarks import memory_jobs as jobs

SIMULATED = {"device": "cuda", "simulate": "always"}
JOBS = [jobs.accumulation_by_the_loop, jobs.accumulation_by_the_step, jobs.gan, jobs.ema_teacher]


@pytest.mark.parametrize("make", [*JOBS, pytest.param(jobs.lora_with_checkpointing, marks=pytest.mark.heavy)])
def test_the_estimate_is_within_3_percent_of_the_allocators_peak(make):
    assert make(128, 128).estimate().peak == pytest.approx(jobs.real_peak(lambda: make(128, 128)), rel=0.03)


@pytest.mark.heavy
def test_a_ranks_share_is_within_10_percent_of_a_real_ranks():
    can_shard_on_a_cpu = hasattr(torch.cpu.Stream, "record_event")
    shardings = ["none", "zero2", "fsdp"] if can_shard_on_a_cpu else ["none"]
    estimates = [jobs.estimate_for_a_rank(each, 128, 128) for each in shardings]
    assert estimates == pytest.approx(jobs.real_peak_of_a_rank(shardings, 128, 128), rel=0.10)


def blocks(width=256):
    return nn.Sequential(nn.Linear(8, width), *(jobs.Block(width) for _ in range(4)), nn.Linear(width, 3))


def check(model, batch_size=16, **options):
    options.setdefault("optimizer", torch.optim.AdamW(model.parameters()))
    report = check_model(model, loader(Samples(count=batch_size), batch_size=batch_size, num_workers=0), **options)
    return report, report.to_dict()["memory"]


def test_the_scalers_skipped_steps_do_not_hide_the_optimizers_state():
    model = Net(lambda net, x: net.fc(x * 100), fc=nn.Linear(8, 2**12))
    _, memory = check(model, 2, precision="fp16-mixed", **SIMULATED)
    assert memory["parts"]["optimizer_state"] == pytest.approx(2 * memory["parts"]["parameters"], rel=0.02)


def test_without_an_optimizer_nothing_is_said_to_fit():
    report, memory = check(Net(), optimizer=None, machine={"gpu_memory_gib": 80}, **SIMULATED)
    assert memory["verdict"] is None and memory["max_batch_size"] is None
    assert "leaves out an optimizer's state" in skipped(report)["device-memory"]


def test_the_remedies_come_cheapest_first_and_each_fits():
    machine = {"gpu_memory_gib": 0.015}
    report, memory = check(blocks(128), 512, machine=machine, budget_s=600, **SIMULATED)
    changes = [next(iter(remedy)) for remedy in memory["remedies"]]
    assert only(report, "device-memory") and changes[0] == "batch_size" and "checkpoints" in changes
    assert changes == sorted(changes, key=["batch_size", "precision", "checkpoints", "sharding"].index)
    smaller = memory["remedies"][0]
    _, then = check(blocks(128), smaller["batch_size"], machine=machine, **SIMULATED)
    assert then["verdict"] == "fits"
    assert smaller["peak_bytes"] == pytest.approx(then["accumulating_peak_bytes"] or then["peak_bytes"], rel=0.01)


def test_an_updates_temporaries_are_not_activations_and_only_sharding_helps():
    report, memory = check(blocks(), 2, machine={"gpu_memory_gib": 0.03}, **SIMULATED)
    assert memory["parts"]["optimizer_temporaries"] > 100 * memory["parts"]["activations"]
    assert only(report, "device-memory").fix.startswith("shard with") and len(memory["remedies"]) == 1


def test_batches_that_come_ready_made_have_no_largest_size():
    ready = loader([(features(i, 4, 8), torch.arange(4) % 3) for i in range(8)], batch_size=None, num_workers=0)
    memory = check_model(data=ready, machine={"gpu_memory_gib": 1}, **SIMULATED).to_dict()["memory"]
    assert memory["verdict"] == "fits" and memory["max_batch_size"] is None


@pytest.mark.heavy
def test_a_quantised_model_under_lora_is_estimated_from_its_config_file(tmp_path):
    for library in ("transformers", "peft"):
        pytest.importorskip(library)
    pytest.importorskip("bitsandbytes", minversion="0.51")  # up to 0.49 there is no estimate, and 0.50 is untried
    width, inner, words = 2**12, 2**22, 2**10
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": 2, "vocab_size": words}
    write(tmp_path / "weights", config_json=json.dumps({"model_type": "llama", "dtype": "bfloat16"} | sizes))
    pipeline = """
        import peft, torch, transformers
        def data():
            return [{"input_ids": row, "labels": row} for row in torch.randint(99, (4, 16))]
        def model():
            bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16")
            base = transformers.AutoModelForCausalLM.from_pretrained("weights", quantization_config=bits)
            return peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
        """
    config = """
        dataset: {_target_: pipeline.py:data}
        loader: {batch_size: 1}
        model: {_target_: pipeline.py:model}
        optimizer: {_target_: bitsandbytes.optim.AdamW8bit}
        device: cuda
        checks: {simulate: always}
        """
    memory = preflight.run(write(tmp_path, pipeline_py=pipeline, job_yaml=config)).to_dict()["memory"]
    packed, trained = 2 * 3 * width * inner, 2 * 2 * 8 * width
    # Half a byte a weight, and a float32 scale for each 64. Each of Adam's moments takes one byte.
    assert memory["parts"]["parameters"] == pytest.approx(packed * (1 / 2 + 4 / 64), rel=0.01)
    assert memory["parts"]["optimizer_state"] == pytest.approx(2 * trained, rel=0.1) and not memory["uncounted"]
