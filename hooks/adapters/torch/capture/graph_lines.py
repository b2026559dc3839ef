"""The lines and the modules that the nodes of a graph were traced from, by `torch.export` or by Dynamo."""

from __future__ import annotations

import os
import re
import weakref

import torch
from torch import fx

from opscope.hooks.ops.op import Site
from opscope.hooks.recording.recorder import Recorder
from opscope.hooks.recording.source_line import SourceLines

_FRAME = re.compile(r'File "(.+)", line (\d+), in ')
_ASSIGNMENT = re.compile(r"\s+(\w+)(?::.*?)? = ")
_SOURCE_LINES = SourceLines()
_SOURCE_LINES.skip([os.path.dirname(torch.__file__)])
_sites: weakref.WeakKeyDictionary[object, dict[int, Site]] = weakref.WeakKeyDictionary()


def traced_site(node: fx.Node) -> Site:
    """Its module is as the tracer wrote it: `layers.0`, or `L['self'].layers.0`."""
    frames = reversed(_FRAME.findall(node.meta.get("stack_trace") or ""))
    file, line = next((frame for frame in frames if _SOURCE_LINES.is_users(frame[0])), ("", 0))
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    module, kind = modules[-1] if modules else ("", "")
    return Site(file, int(line), module, getattr(kind, "__name__", None) or str(kind).rpartition(".")[2])


def map_lines(recorder: Recorder, module: fx.GraphModule) -> None:
    """The module's code is generated, with a line for each node."""
    source = module.code  # It may be generated only now.
    code = type(module).forward.__code__
    if code not in _sites:
        sites = {node.name: traced_site(node) for node in module.graph.nodes}
        names = (_ASSIGNMENT.match(line) for line in source.split("\n"))
        _sites[code] = {
            number: site
            for number, name in enumerate(names, 1)
            if name and (site := sites.get(name[1])) and (site.file or site.module)
        }
    recorder.map_source(code.co_filename, _sites[code])
