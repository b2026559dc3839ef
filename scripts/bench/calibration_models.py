"""One training step of each of many small architectures, with random weights, in several precisions."""

import contextlib
from functools import partial

import torch
from calibration_kernels import other_kernels
from torch import nn
from torch.nn import functional as F

SETTINGS = {  # The weights' dtype, autocast's, and whether the kernels are those of calibration_kernels.py.
    "float32": (torch.float32, None, False),
    "bfloat16": (torch.bfloat16, None, False),
    "autocast-bfloat16": (torch.float32, torch.bfloat16, False),
    "autocast-float16": (torch.float32, torch.float16, False),
    "float32-other-kernels": (torch.float32, None, True),
    "bfloat16-other-kernels": (torch.bfloat16, None, True),
}
_WORDS, _CLASSES = 200, 10
_LAYERS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_ENCODER = {**_LAYERS, "intermediate_size": 128}
_DECODER = {**_ENCODER, "num_key_value_heads": 2, "head_dim": 16}
_BOTH = {"d_model": 64} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 128))
}
_PATCHES = {"image_size": 32, "patch_size": 8}
_STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}


def _transformers(task, name, **sizes):
    import transformers

    transformers.logging.set_verbosity_error()
    tokens = {"vocab_size": _WORDS, "pad_token_id": 0, "decoder_start_token_id": 1}
    config = transformers.AutoConfig.for_model(name, num_labels=_CLASSES, **tokens, **sizes)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def _text(task, name, **sizes):
    tokens = torch.randint(3, _WORDS, (2, 40))
    mask = (torch.arange(40) < torch.tensor([[40], [29]])).long()
    model = _transformers(task, name, **sizes)
    return model, lambda _: model(input_ids=tokens, attention_mask=mask, labels=tokens).loss


def _classifier(task, shape, name, **sizes):
    samples, labels = torch.randn(4, *shape), torch.randint(_CLASSES, (4,))
    model = _transformers(task, name, **sizes)
    return model, lambda dtype: model(samples.to(dtype), labels=labels).loss


def _recurrent():
    model = nn.ModuleList([nn.LSTM(24, 32, 2), nn.GRU(32, 16, bidirectional=True), nn.Linear(32, 12)])
    frames, letters = torch.randn(30, 4, 24), torch.randint(1, 12, (4, 8))

    def loss(dtype):
        scores = model[2](model[1](model[0](frames.to(dtype))[0])[0])
        return F.ctc_loss(scores.float().log_softmax(-1), letters, [30] * 4, [8] * 4)

    return model, loss


def _unet():
    down = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(4, 16), nn.Mish()
    )
    middle = nn.Sequential(
        *(nn.AvgPool2d(2), nn.Conv2d(16, 16, 5, padding=2), nn.InstanceNorm2d(16, affine=True), nn.PReLU()),
        *(nn.MaxPool2d(2), nn.ConvTranspose2d(16, 16, 4, 2, 1), nn.ELU(), nn.Upsample(None, 2, "bilinear")),
    )
    model, images = nn.ModuleList([down, middle, nn.Conv2d(32, 3, 1)]), torch.rand(4, 3, 32, 32)

    def loss(dtype):
        near = down(images.to(dtype))
        logits = model[2](torch.cat([near, middle(near)], 1))
        return F.binary_cross_entropy_with_logits(logits, images.to(logits.dtype))

    return model, loss


def _long_sums():
    """Gradients that sum tens of thousands of terms, in blocks of one sign."""
    model = nn.Sequential(
        *(
            nn.Conv2d(3, 8, 3),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.Conv2d(8, 8, 3),
            nn.GroupNorm(2, 8),
            nn.SiLU(),
        ),
        *(nn.Linear(44, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, _CLASSES)),
    )
    images, labels = torch.rand(16, 3, 48, 48), torch.randint(_CLASSES, (16,))
    return model, lambda dtype: F.cross_entropy(model(images.to(dtype)), labels)


def _graph():
    model = nn.ModuleList([nn.Linear(16, 32), nn.Linear(64, 1), nn.Linear(32, 32)])
    nodes, (sources, targets) = torch.randn(60, 16), torch.randint(60, (2, 300))

    def loss(dtype):
        x = F.softplus(model[0](nodes.to(dtype)))
        weights = model[1](torch.cat([x[sources], x.index_select(0, targets)], 1)).sigmoid()
        messages = weights * x[sources]
        y = F.normalize(model[2](messages.new_zeros(60, 32).index_add(0, targets, messages)))
        return F.cross_entropy(y @ y.T / 0.1, torch.arange(60)) + F.smooth_l1_loss(y.var(0), y.mean(0))

    return model, loss


_causal, _masked, _translation = (partial(_text, task) for task in ("CausalLM", "MaskedLM", "Seq2SeqLM"))
_image = partial(_classifier, "ImageClassification", (3, 32, 32))
_audio = partial(_classifier, "AudioClassification", (800,))
_WAVES = {"conv_dim": (16, 16), "conv_stride": (5, 4), "conv_kernel": (10, 4), "mask_time_prob": 0}
_WAVES |= {**_ENCODER, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}

TUNING = {
    "gpt2": partial(_causal, "gpt2", **_LAYERS),
    "llama": partial(_causal, "llama", **_DECODER),
    "mixtral": partial(_causal, "mixtral", **_DECODER, num_local_experts=4),
    "gemma2": partial(_causal, "gemma2", **_DECODER),
    "bloom": partial(_causal, "bloom", **_LAYERS),
    "bert": partial(_masked, "bert", **_ENCODER),
    "deberta": partial(_masked, "deberta-v2", **_ENCODER, relative_attention=True, pos_att_type=["c2p"]),
    "t5": partial(_translation, "t5", d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4),
    "vit": partial(_image, "vit", **_ENCODER, **_PATCHES),
    "swin": partial(
        _image, "swin", image_size=32, embed_dim=16, depths=[2, 1], num_heads=[2, 2], window_size=4
    ),
    "resnet": partial(_image, "resnet", embedding_size=16, **_STAGES),
    "convnext": partial(_image, "convnext", num_stages=2, **_STAGES),
    "mobilenet": partial(_image, "mobilenet_v1", depth_multiplier=0.125),
    "wav2vec2": partial(_audio, "wav2vec2", **_WAVES),
    "recurrent": _recurrent,
    "unet": _unet,
    "graph": _graph,
    "long sums": _long_sums,
}
HELD_OUT = {  # Set nothing by these. If one must be looked into, move it to `TUNING` and add another here.
    "qwen3": partial(_causal, "qwen3", **_DECODER),
    "phi": partial(_causal, "phi", **_ENCODER),
    "falcon": partial(_causal, "falcon", **_LAYERS),
    "opt": partial(_causal, "opt", **_LAYERS, ffn_dim=128, word_embed_proj_dim=64),
    "gpt_neox": partial(_causal, "gpt_neox", **_ENCODER),
    "olmoe": partial(_causal, "olmoe", **_ENCODER, num_experts=4, num_experts_per_tok=2),
    "electra": partial(_masked, "electra", **_ENCODER, embedding_size=32),
    "convbert": partial(_masked, "convbert", **_ENCODER, embedding_size=64),
    "bart": partial(_translation, "bart", **_BOTH),
    "dinov2": partial(_image, "dinov2", **_LAYERS, **_PATCHES),
    "regnet": partial(_image, "regnet", embedding_size=16, groups_width=8, **_STAGES),
    "poolformer": partial(_image, "poolformer", num_encoder_blocks=2, **_STAGES),
    "bit": partial(_image, "bit", embedding_size=16, num_groups=4, **_STAGES),
    "hubert": partial(_audio, "hubert", **_WAVES),
}


def settings_for(name):
    """oneDNN has no float16 LSTM on most processors."""
    return [setting for setting in SETTINGS if (name, setting) != ("recurrent", "autocast-float16")]


@contextlib.contextmanager
def training_step(build, setting, seed):
    """Gives the step as a function, with its model built and its kernels in place."""
    dtype, autocast, replaces_kernels = SETTINGS[setting]
    torch.manual_seed(seed)
    model, loss_in = build()
    model.to(dtype).train()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=autocast == torch.float16)

    def step():
        with torch.autocast("cpu", autocast, enabled=bool(autocast)):
            loss = loss_in(dtype)
        scaler.scale(loss).backward()
        if dtype == torch.float32:  # An update of 16-bit weights is lossy, and rightly reported.
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            scaler.step(optimizer)

    with other_kernels() if replaces_kernels else contextlib.nullcontext():
        yield step
