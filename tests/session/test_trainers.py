"""Trainers that step in their own way. Each is healthy, and trains to its end after the check."""

import pytest
import torch
from support import assert_clean, features, skipped
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.heavy

transformers, datasets = pytest.importorskip("transformers"), pytest.importorskip("datasets")

WORDS = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{number}" for number in range(4, 32))]


@pytest.fixture
def arguments(tmp_path):
    quiet = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    return {"output_dir": str(tmp_path), "max_steps": 2, "use_cpu": True, "bf16": False, **quiet}


def checked(trainer, **options):
    from preflight.integrations.transformers import PreflightCallback

    trainer.add_callback(callback := PreflightCallback(raise_on_error=False, **options))
    assert trainer.train().global_step == 2
    assert not [finding for finding in callback.report.findings if finding.severity == "error"], str(callback.report)
    return callback.report


def assert_stepped(report):
    assert_clean(report)
    assert not {"step", "backward", "optimizer", "checkpoint"} & skipped(report).keys(), str(report)


class Binary(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 1)

    def forward(self, x, labels):
        logits = self.linear(x)[:, 0]
        return {"loss": F.binary_cross_entropy_with_logits(logits, labels), "logits": logits}


def binary(kind, arguments, **more):
    rows = [{"x": features(index), "labels": torch.tensor(index % 2.0)} for index in range(48)]
    options = transformers.TrainingArguments(**arguments | more)
    return kind(Binary(), options, train_dataset=rows[:32], eval_dataset=rows[32:])


class WithBce(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        loss = F.binary_cross_entropy(outputs["logits"].sigmoid(), inputs["labels"])
        return (loss, outputs) if return_outputs else loss


def test_only_the_model_is_autocast_and_evaluation_runs_on_the_simulated_gpu(arguments):
    trainer = binary(WithBce, arguments, bf16=True, eval_strategy="epoch")
    assert_stepped(checked(trainer, device="cuda", simulate="always"))


def test_a_failure_of_the_imitation_is_a_skipped_check(arguments):
    class Counting(transformers.Trainer):
        def get_batch_samples(self, batches, *more):
            self.position = batches.gi_frame.f_lineno  # only the real loader's iterator has a frame
            return super().get_batch_samples(batches, *more)

    assert "could not run it" in skipped(checked(binary(Counting, arguments)))["step"]


def test_a_batch_that_the_trainer_will_shrink_is_no_error(arguments):
    class Wide(Binary):
        def forward(self, x, labels):
            return super().forward(self.linear.weight.mul(x).repeat(1, 2**17).view(len(x), -1, 8).mean(1), labels)

    trainer = binary(transformers.Trainer, arguments, auto_find_batch_size=True)
    trainer.model.__class__ = Wide
    assert "smaller" in skipped(checked(trainer, machine={"gpu_memory_gib": 0.02}))["device-memory"]


def llama(kind="LlamaForCausalLM", width=32, **config):
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), use_cache=False, **sizes, **config)
    return getattr(transformers, kind)(config)


def preferences():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    rows = [{"prompt": f"w{i} w5", "chosen": f" w6 w{i + 1}", "rejected": f" w{i + 2}"} for i in range(4, 20)]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    return {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}


def length(completions, **_):
    return [float(len(completion)) for completion in completions]


@pytest.mark.parametrize("kind", ["dpo", "reward", "grpo"])
def test_trl_trainers_are_stepped(arguments, kind):
    trl = pytest.importorskip("trl", minversion="0.14" if kind == "grpo" else None)
    if kind == "dpo":
        trainer = trl.DPOTrainer(llama(), ref_model=llama(), args=trl.DPOConfig(**arguments), **preferences())
    elif kind == "reward":
        model = llama("LlamaForSequenceClassification", num_labels=1, pad_token_id=WORDS.index("<pad>"))
        trainer = trl.RewardTrainer(model, args=trl.RewardConfig(**arguments), **preferences())
    else:
        options = trl.GRPOConfig(**arguments, num_generations=2, max_completion_length=4)
        trainer = trl.GRPOTrainer(llama(), length, args=options, **preferences())
    assert_stepped(checked(trainer))


def test_qlora_is_stepped_where_eval_mode_would_repack_it(arguments, tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes", minversion="0.49")  # the first to repack weights for a CPU
    peft = pytest.importorskip("peft")
    llama(width=128).save_pretrained(tmp_path / "base")
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "base", device_map="cpu", quantization_config=four_bits
    )
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    for layer in model.modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            layer.support_avx512bf16_for_cpu = True
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(4, 32, (16, 6))]
    assert_stepped(
        checked(transformers.Trainer(model, transformers.TrainingArguments(**arguments), train_dataset=rows))
    )


def test_backward_can_be_turned_off(arguments):
    assert "backward" in skipped(checked(binary(transformers.Trainer, arguments), backward=False))


def test_the_estimate_for_an_sft_trainer_has_gradients_and_the_optimizers_state(arguments):
    trl = pytest.importorskip("trl")
    rows = datasets.Dataset.from_list([{"text": f"w{i} w5 w{i + 1}"} for i in range(4, 20)])
    options = trl.SFTConfig(**arguments, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    trainer = trl.SFTTrainer(llama(width=256), args=options, **preferences() | {"train_dataset": rows})
    memory = checked(trainer, machine={"gpu_memory_gib": 24}).to_dict()["memory"]
    assert memory["verdict"] == "fits"
    assert memory["peak_bytes"] >= 4 * sum(weight.nbytes for weight in trainer.model.parameters())
