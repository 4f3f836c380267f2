"""Healthy jobs on the libraries' own architectures, with random weights. Each gives (model, loader, step)."""

import functools

import timm
import torch
import torchvision
import transformers
from torch.nn import functional as F
from torch.utils.data import DataLoader

TEXT = {"vocab_size": 200, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}


def loader_of(make, count, batch_size, **options):
    samples = [make(torch.Generator().manual_seed(index), index) for index in range(count)]
    return DataLoader(samples, batch_size, shuffle=True, **options)


def own_loss(model, batch):
    return model(**batch).loss


def classifier(make, side=64, batch_size=4, count=12):
    def step(model, batch):
        output = model(batch[0])
        parts = output if isinstance(output, tuple) else [output]  # auxiliary heads
        return sum(F.cross_entropy(part, batch[1]) for part in parts)

    return make(), loader_of(lambda g, i: (torch.rand(3, side, side, generator=g), i % 5), count, batch_size), step


def segmenter():
    model = torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None, num_classes=5)
    data = loader_of(lambda g, i: (torch.rand(3, 64, 64, generator=g), torch.randint(5, (64, 64), generator=g)), 12, 4)
    return model, data, lambda model, batch: F.cross_entropy(model(batch[0])["out"], batch[1])


def detector(name, side=96, batch_size=2, count=6, **options):
    def sample(generator, index):
        corners = torch.rand(1 + index % 3, 2, generator=generator) * side / 2
        target = {"boxes": torch.cat([corners, corners + side / 3], 1), "labels": torch.ones(len(corners)).long()}
        masks = (torch.rand(len(corners), side, side, generator=generator) > 0.5).byte()
        return torch.rand(3, side, side, generator=generator), target | ({"masks": masks} if "mask" in name else {})

    sizes = {} if "ssd" in name else {"min_size": side, "max_size": side}
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=3, **sizes, **options)
    data = loader_of(sample, count, batch_size, collate_fn=lambda samples: tuple(map(list, zip(*samples, strict=True))))
    return model, data, lambda model, batch: sum(model(*batch).values())


def language(auto, kind, labels="tokens", length=16, batch_size=4, count=24, **sizes):
    def sample(generator, index):
        ids = torch.randint(5, 200, (length,), generator=generator)
        mask = (torch.arange(length) < length - index % 5).long()
        target = ids.masked_fill(mask == 0, -100) if labels == "tokens" else index % 2
        return {"input_ids": ids, "attention_mask": mask, "labels": target}

    config = transformers.AutoConfig.for_model(kind, **sizes)
    return getattr(transformers, auto).from_config(config), loader_of(sample, count, batch_size), own_loss


def whisper():
    sizes = {
        f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 1), ("attention_heads", 2))
    }
    config = transformers.WhisperConfig(d_model=32, max_source_positions=20, **sizes)

    def sample(generator, index):
        return {
            "input_features": torch.randn(80, 40, generator=generator),
            "labels": torch.randint(999, (6,), generator=generator),
        }

    return transformers.WhisperForConditionalGeneration(config), loader_of(sample, 16, 4), own_loss


def clip():
    config = transformers.CLIPConfig(text_config=TEXT, vision_config=TEXT | {"image_size": 32, "patch_size": 8})

    def sample(generator, index):
        return {
            "pixel_values": torch.randn(3, 32, 32, generator=generator),
            "input_ids": torch.randint(200, (8,), generator=generator),
        }

    return (
        transformers.CLIPModel(config),
        loader_of(sample, 32, 8),
        lambda model, batch: model(**batch, return_loss=True).loss,
    )


def vision(name, side=64, **options):
    return functools.partial(classifier, lambda: torchvision.models.get_model(name, num_classes=5, **options), side)


def from_timm(name, side=64, **options):
    return functools.partial(classifier, lambda: timm.create_model(name, num_classes=5, **options), side)


def text(auto, kind, labels="tokens", **sizes):
    return functools.partial(language, auto, kind, labels, **sizes)


ARCHITECTURES = {
    "mobilenet_v3_small": vision("mobilenet_v3_small"),
    "efficientnet_b0": vision("efficientnet_b0"),
    "densenet121": vision("densenet121"),
    "googlenet": vision("googlenet", init_weights=False),
    "swin_t": vision("swin_t"),
    "deeplabv3": segmenter,
    "ssdlite": functools.partial(detector, "ssdlite320_mobilenet_v3_large"),
    "fcos": functools.partial(detector, "fcos_resnet50_fpn"),
    "maskrcnn": functools.partial(detector, "maskrcnn_resnet50_fpn", box_batch_size_per_image=16),
    "convnext_atto": from_timm("convnext_atto"),
    "mixer_s32": from_timm("mixer_s32_224", img_size=64),
    "regnety_002": from_timm("regnety_002"),
    "llama": text("AutoModelForCausalLM", "llama", **TEXT),
    "mixtral": text("AutoModelForCausalLM", "mixtral", num_key_value_heads=2, num_local_experts=4, **TEXT),
    "roberta": text("AutoModelForMaskedLM", "roberta", **TEXT),
    "deberta-v2": text("AutoModelForSequenceClassification", "deberta-v2", "classes", pooler_hidden_size=32, **TEXT),
    "bart": text("AutoModelForSeq2SeqLM", "bart", vocab_size=200, d_model=32, encoder_layers=1, decoder_layers=1),
    "whisper": whisper,
    "clip": clip,
}
