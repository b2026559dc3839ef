"""The training steps that the capture benchmark times. The peers' environment imports this too."""

import functools
import os

import torch
import transformers

MODELS = ("gpt2-tiny", "gpt2-6", "resnet-18")
DEVICE = os.environ.get("BENCH_DEVICE", "cpu")


@functools.lru_cache(maxsize=1)
def build(name):
    model, batch = on_the_host(name)
    return model.to(DEVICE), {key: tensor.to(DEVICE) for key, tensor in batch.items()}


def on_the_host(name):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    if name == "resnet-18":
        config = transformers.ResNetConfig(
            layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
        )
        batch = {"pixel_values": torch.randn(4, 3, 128, 128), "labels": torch.arange(4)}
        return transformers.ResNetForImageClassification(config).train(), batch
    if name == "gpt2-tiny":
        config, length = transformers.GPT2Config(n_layer=4, n_embd=64, n_head=4, vocab_size=512), 32
    else:
        config, length = transformers.GPT2Config(n_layer=6), 128
    tokens = torch.randint(config.vocab_size, (2, length))
    return transformers.GPT2LMHeadModel(config).train(), {"input_ids": tokens, "labels": tokens}


def step(name):
    model, batch = build(name)
    model.zero_grad()
    model(**batch).loss.backward()
    torch.get_device_module(DEVICE).synchronize()
