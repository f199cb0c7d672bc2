"""A model and data for the example loops: a byte-level LSTM with dropout, on one file of Python's own source."""

import argparse
from pathlib import Path

import torch
from torch import nn

STEPS, BATCH, SEQ = 200, 16, 32


class TinyModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.lstm = nn.Embedding(256, 48), nn.LSTM(48, 48, batch_first=True)
        self.dropout, self.head = nn.Dropout(0.1), nn.Linear(48, 256)
        self.head.weight = self.embed.weight

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.dropout(self.lstm(self.embed(ids))[0]))


def windows() -> torch.Tensor:
    return torch.tensor(list(Path(argparse.__file__).read_bytes())).unfold(0, SEQ + 1, SEQ)


def loss_of(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
