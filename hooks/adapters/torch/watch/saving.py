"""Writes a faulty pass to files: its batch, the pass itself with its models, and a script that runs it."""

from __future__ import annotations

import copy
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cloudpickle
import safetensors.torch
import torch

from opscope.hooks.adapters.torch.compiled import internals
from opscope.hooks.adapters.torch.watch.contents import dense, is_sharded
from opscope.hooks.adapters.torch.watch.replay import Replay
from opscope.hooks.files import replacing, write_text
from opscope.hooks.libraries import is_library

_SCRIPT = '''\
"""Runs one saved pass of a training run under an audit. Exits with 1 while its NaN or Inf shows.

The file beside this one is a pickle, with the models and their weights: load only your own.
"""

import runpy
import sys
from pathlib import Path

import torch
from opscope.client import audit

FOLDERS = {folders!r}  # Where the run found its own modules.
INIT = {init!r}

sys.path += FOLDERS
kernels = INIT and runpy.run_path(INIT)
saved = torch.load(Path(__file__).with_suffix(".pt"), weights_only=False)
with audit() as report:
    shown = saved.run()
print(report)
print("A loss or a gradient is not finite." if shown else "The losses and the gradients are finite.")
sys.exit(shown)
'''


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # Accelerate wraps a model's forward in this for mixed precision, and it refuses to be pickled.
        if type(value).__name__ == "ConvertOutputsToFp32":
            return type(value), (value.model_forward,)
        return super().reducer_override(value)


_PICKLE_MODULE = SimpleNamespace(__name__=__name__, Pickler=_Pickler)


def save(replay: Replay, stem: Path, init: str | None) -> tuple[list[Path], str]:
    """Gives the files, and what they lack, if anything."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    batch, state, script = (Path(f"{stem}.{suffix}") for suffix in ("safetensors", "pt", "py"))
    with replacing(batch) as file:
        file.write(safetensors.torch.save(_batch_of(replay)))
    eager = copy.copy(replay)
    eager.calls = [copy.copy(call) for call in replay.calls]
    for call in eager.calls:
        call.function, call.owner = _unwrapped(call.function), _unwrapped(call.owner)
    models = {id(call.owner): call.owner for call in eager.calls if call.owner is not None}.values()
    if any(is_sharded(parameter) for model in models for parameter in model.parameters()):
        obstacle = "the model is sharded"
    else:
        obstacle = _pickle(eager, state)
    if obstacle:
        with replacing(state) as file:
            torch.save([_weights_of(model) for model in models], file)
        return [
            batch,
            state,
        ], f"No script was saved, since {obstacle}. The .pt file has the weights that its process holds."
    folders = [
        os.path.abspath(each) for each in sys.path if not is_library(each) and os.path.isdir(each or ".")
    ]
    write_text(script, _SCRIPT.format(folders=list(dict.fromkeys(folders)), init=init))
    return [script, state, batch], ""


def _pickle(replay: Replay, path: Path) -> str:
    """Gives why it could not be done."""
    try:
        with replacing(path) as file:
            torch.save(replay, file, _PICKLE_MODULE, cloudpickle.DEFAULT_PROTOCOL)
    except OSError:
        raise
    except Exception as error:
        return f"the pass can't be pickled ({type(error).__name__}: {error})"
    return ""


def _batch_of(replay: Replay) -> dict[str, torch.Tensor]:
    """Each tensor that the graph took from outside, under the call and the input that it was."""
    return {
        f"{order}.{call.name}.input{position}": dense(operand.value).to("cpu", copy=True).contiguous()
        for order, call in enumerate(call for call in replay.calls if call.differentiable)
        for position, operand in enumerate(call.operands)
        if operand.value is not None and not operand.value.requires_grad
    }


def _weights_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """`state_dict` may gather shards from other ranks."""
    named = (*model.named_parameters(), *model.named_buffers())
    return {name: dense(each).detach().cpu() for name, each in named}


def _unwrapped(function: Any) -> Any:
    """Without what compiles it or joins it to other ranks."""
    if isinstance(function, torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(function.module)
    if isinstance(function, internals.CompiledFunction):
        return function.args[1]
    return _unwrapped(function._orig_mod) if hasattr(function, "_orig_mod") else function
