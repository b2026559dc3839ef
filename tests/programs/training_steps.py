"""One training step each of three small networks, for faulty kernels to run under."""

import torch
import torch.nn.functional as F
from torch import nn


def language(dtype):
    embed, norm = nn.Embedding(50, 72).to(dtype), nn.LayerNorm(72).to(dtype)
    up, down = nn.Linear(72, 96).to(dtype), nn.Linear(96, 50).to(dtype)
    tokens = torch.randint(50, (3, 29))
    x = norm(embed(tokens))
    scores = (x @ x.transpose(1, 2) / 72).masked_fill(torch.ones(29, 29).triu(1).bool(), float("-inf"))
    hidden = up(x + torch.softmax(scores, -1) @ x)
    logits = torch.tanh(down(F.gelu(hidden) * F.silu(hidden)))
    F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten()).backward()


def vision(dtype):
    stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2))
    body = nn.Sequential(nn.GroupNorm(2, 8), nn.LeakyReLU(0.1), nn.AvgPool2d(3, 2, 1))
    x = body.to(dtype)(stem.to(dtype)(torch.randn(4, 3, 18, 18).to(dtype)))
    x = torch.sigmoid(F.interpolate(x, size=9, mode="bilinear")).cumsum(-1)
    F.mse_loss(x, torch.randn_like(x)).backward()


def attention(dtype):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True).to(dtype)
    layer(torch.randn(2, 9, 16).to(dtype)).pow(3).mean().backward()


def update(dtype):
    weight = torch.randn(40, 40).to(dtype).requires_grad_()
    rows = weight[torch.tensor([3, 1, 3])].float().bfloat16()
    counts = torch.arange(12).view(3, 4).t().cumsum(0)
    (rows.topk(4).values.sum() * counts.sum()).backward()
    torch.optim.Adam([weight], lr=0.1, foreach=False).step()
