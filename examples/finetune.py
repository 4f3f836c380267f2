"""Tune the last blocks of a language model of 6.7 billion weights, on made-up documents. It has one fault."""

import argparse

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

WORDS, WIDTH, HEADS, BLOCKS, LENGTH = 32_000, 4096, 32, 32, 2048
TOOL_CALL = 32_000  # a token that was added to the tokenizer later


class Documents(Dataset):
    def __len__(self) -> int:
        return 20_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = torch.randint(WORDS, (LENGTH + 1,), generator=torch.Generator().manual_seed(index))
        if index == 17_204:
            tokens[0] = TOOL_CALL
        return tokens[:-1], tokens[1:]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.words(tokens) + self.places.weight))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    epochs = parser.parse_args().epochs
    model = Gpt().requires_grad_(False).to("cuda", torch.bfloat16)
    tuned = nn.ModuleList([model.blocks[-4:], model.head]).float().requires_grad_()
    optimizer = torch.optim.AdamW(tuned.parameters(), lr=1e-5)
    loader = DataLoader(Documents(), batch_size=8, shuffle=True, num_workers=2)
    for _ in range(epochs):
        for tokens, targets in loader:
            with torch.autocast("cuda", torch.bfloat16):
                loss = F.cross_entropy(model(tokens.cuda()).flatten(0, 1), targets.cuda().flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.save(tuned.state_dict(), "tuned.pt")


if __name__ == "__main__":
    main()
