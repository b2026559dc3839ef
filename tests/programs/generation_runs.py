"""A tiny Llama that generates with and without a cache, and reads texts alone, padded and packed."""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

PAD = 1
TEXTS = [[7, PAD, 12, 7, 45, 3, PAD, 9, 20], [PAD, 30, 8], [5, 7, PAD, 2, 2]]


def llama(layers=2, dtype=torch.float32, spread=0.1, attention="sdpa"):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=60,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=spread,
        attn_implementation=attention,
    )
    return LlamaForCausalLM(config).to(dtype).eval()


@torch.no_grad()
def generate(model, cached, steps=4, restart_positions=False, forced=False):
    """`forced` feeds a fixed text, whatever the model would choose."""
    tokens, cache = torch.tensor([TEXTS[0][:5]]), DynamicCache(config=model.config) if cached else None
    for step in range(steps):
        known = cache.get_seq_length() if cached else 0
        positions = torch.arange(tokens.shape[1] - known)[None] + (0 if restart_positions else known)
        logits = model(
            tokens[:, known:], position_ids=positions, past_key_values=cache, use_cache=cached
        ).logits
        following = torch.tensor([[step * step % 11]]) if forced else logits[:, -1:].argmax(-1)
        tokens = torch.cat([tokens, following], 1)
    return tokens


@torch.no_grad()
def alone(model):
    for text in TEXTS:
        model(torch.tensor([text]))


@torch.no_grad()
def padded(model, side="left", masked=True):
    texts = [torch.tensor(text) for text in TEXTS]
    mask = pad_sequence([torch.ones_like(text) for text in texts], True, 0, side)
    model(pad_sequence(texts, True, PAD, side), attention_mask=mask if masked else None)


@torch.no_grad()
def packed(model, masked=True):
    positions = torch.cat([torch.arange(len(text)) for text in TEXTS])
    owners = (positions == 0).cumsum(0) * masked
    mask = (owners[:, None] == owners).tril()
    tokens = torch.tensor([[token for text in TEXTS for token in text]])
    model(tokens, position_ids=positions[None], attention_mask=mask[None, None])
