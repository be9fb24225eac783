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


@dataclass
class Program:
    """``code`` defines ``Part(weights)``, a module that takes tensors and returns a tuple of them."""

    name: str
    code: str
    weights: dict[str, torch.Tensor]
    inputs: list[dict[str, torch.Tensor]]
    needs: list[str] = field(default_factory=list)  # what it imports beyond torch and the standard library

    def load(self, setting: LoadedModel, folder: Path) -> Part:
        """Run the code from a file, since exporters read a model's source."""
        name = "part_" + safe_name(self.name).rpartition("-")[2]
        write_text(path := folder / f"{name}.py", text := f"import torch\n\n{self.code}")
        home = sys.modules[name] = types.ModuleType(name)
        home.__file__ = str(path)
        exec(compile(text, str(path), "exec"), vars(home))
        module = home.Part({key: tensor.clone() for key, tensor in self.weights.items()})
        return Part(self.name, module, [Inputs(tuple(each.values()), {}, tuple(each)) for each in self.inputs], setting)
