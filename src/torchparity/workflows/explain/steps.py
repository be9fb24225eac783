"""For ``--generate``: the single calls that a failing step is made of."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from torchparity.models.decoding import TOKENS
from torchparity.models.inputs import Inputs
from torchparity.models.loaded import LoadedModel
from torchparity.workflows.explain.parts import Part


def eager_calls(loaded: LoadedModel, inputs: Inputs, step: int) -> list[tuple[str, torch.nn.Module, Inputs]]:
    """Each call of a graph up to that step, with the graph's name and eager's own cache."""
    assert loaded.generation
    calls: list[tuple[str, torch.nn.Module, Inputs]] = []

    def recording(name: str, module: torch.nn.Module) -> Callable[..., Any]:
        def call(**kwargs: Any) -> Any:
            calls[:] = [*calls[:1], *calls[1:][-1:], (name, module, Inputs((), kwargs, ()).clone())]
            return module(**kwargs)

        return call

    prompt = dict(inputs.kwargs)
    tokens, graphs = prompt.pop(TOKENS), loaded.generation.graphs()
    with torch.no_grad(), loaded.autocast():
        loaded.generation.decoder({each.name: recording(each.name, each.module) for each in graphs}).run(
            prompt, step, tokens
        )
    return calls


def parts(loaded: LoadedModel, inputs: Inputs, step: int) -> list[Part]:
    """The wrong step, and then earlier ones, which may have left it a wrong cache. Each is exported as before."""
    assert loaded.generation
    examples = {graph.name: Inputs((), graph.example, ()) for graph in loaded.generation.graphs()}
    setting, calls = replace(loaded, generation=None), eager_calls(loaded, inputs, step)
    labels = [f"step {step}", f"the call before step {step}", "the first step"]
    return [
        Part(label, module, [examples[name], given], setting)
        for label, (name, module, given) in zip(labels, reversed(calls), strict=False)
    ]
