"""A part as source code and tensors, which is what a reproducer is made of."""

import sys
import types
from dataclasses import dataclass, field
from pathlib import Path

import torch

from torchparity.common.files import safe_name, write_text
from torchparity.models.inputs import Inputs
from torchparity.models.loaded import LoadedModel
from torchparity.workflows.explain.parts import Part


def run_file(path: Path, name: str, **given: object) -> types.ModuleType:
    """Generated code as a module. It comes from a file, since some back ends read a model's source."""
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(given, __file__=str(path))
    exec(compile(path.read_text(encoding="utf-8"), path, "exec"), vars(module))
    return module


@dataclass
class Program:
    """``code`` defines ``Part(weights)``, a module that takes tensors and returns a tuple of them."""

    name: str
    code: str
    weights: dict[str, torch.Tensor]
    inputs: list[dict[str, torch.Tensor]]
    needs: list[str] = field(default_factory=list)  # what it imports beyond torch and the standard library

    def load(self, setting: LoadedModel, folder: Path) -> Part:
        path = folder / f"part_{safe_name(self.name).rpartition('-')[2]}.py"
        write_text(path, f"import torch\n\n{self.code}")
        home = run_file(path, path.stem)
        module = home.Part({key: tensor.clone() for key, tensor in self.weights.items()})
        return Part(self.name, module, [Inputs(tuple(each.values()), {}, tuple(each)) for each in self.inputs], setting)
