import torch
from torch import nn
from torch.utils.data import Dataset

TAGS = ["none", "person", "place", "group", "event", "product", "law", "date", "money", "work", "language", "facility", "vehicle"]


class Spans(Dataset):
    """Pooled encoder features of annotated text spans."""

    def __init__(self, count=5000):
        self.features = torch.randn(count, 24, generator=torch.Generator().manual_seed(0))
        self.tags = [TAGS[best] for best in self.features[:, :12].argmax(1).tolist()]
        for row, tag in {88: "law", 1290: "person", 3741: "vehicle", 4402: "none"}.items():
            self.tags[row] = tag

    def __len__(self):
        return len(self.tags)

    def __getitem__(self, index):
        return self.features[index], TAGS.index(self.tags[index])


class SpanTagger(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.hidden = nn.Linear(24, 32)
        self.out = nn.Linear(32, classes)

    def forward(self, features):
        return self.out(self.hidden(features).relu())
