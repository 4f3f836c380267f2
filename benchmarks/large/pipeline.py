"""Jobs whose activations outweigh a GPU's workspaces, in plain torch."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def images():
    return TensorDataset(torch.rand(128, 3, 224, 224), torch.randint(10, (128,)))


def cnn():
    blocks = [
        nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2))
        for before, after in ((3, 32), (32, 64), (64, 128), (128, 256))
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))


def sequences():
    return TensorDataset(torch.randint(1000, (64, 256)), torch.randint(10, (64,)))


def transformer():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 6)
    return nn.Sequential(nn.Embedding(1000, 512), encoder, nn.Flatten(), nn.Linear(256 * 512, 10))
