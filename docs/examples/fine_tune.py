"""A training loop whose loss turns NaN in step 300, where one row of the batch has no label."""

import torch
from torch import nn


def train(steps: int = 500) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(32, 16), nn.Dropout(0.1), nn.Linear(16, 32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(steps):
        tokens = torch.randint(32, (8, 12))
        labels = tokens.clone()
        if step == 300:
            labels[5] = -100
        losses = nn.functional.cross_entropy(model(tokens).transpose(1, 2), labels, reduction="none")
        loss = (losses.sum(1) / (labels != -100).sum(1)).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


if __name__ == "__main__":
    train()
