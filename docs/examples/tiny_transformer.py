"""A small transformer that trains well in float32, and has a bug in bfloat16 that raises no error."""

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY, WIDTH, HEADS, LENGTH = 512, 64, 4, 640


class Positions(nn.Module):
    """Adds a sinusoidal code of each token's position."""

    def forward(self, x):
        rates = 10_000 ** -torch.linspace(0, 1, WIDTH // 2, device=x.device)
        positions = torch.arange(x.shape[1], device=x.device).to(x.dtype)
        angles = positions[:, None] * rates
        return x + torch.cat([angles.sin(), angles.cos()], dim=-1).to(x.dtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(VOCABULARY, WIDTH), Positions()
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.positions(self.embed(tokens))))


def train_step(device="cpu", dtype=torch.bfloat16):
    torch.manual_seed(0)
    model = Transformer().to(device, dtype)
    tokens = torch.randint(VOCABULARY, (1, LENGTH + 1)).to(device)
    logits = model(tokens[:, :-1])
    loss = F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    return loss.item()


def train_step_float32(device="cpu"):
    return train_step(device, torch.float32)
