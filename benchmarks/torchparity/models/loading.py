"""From a TARGET, or an entry of a catalogue, to a model with inputs."""

import importlib
import random
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from torchparity.errors import UsageError
from torchparity.files import digest, near
from torchparity.models import catalogue, names
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.catalogue import Entry
from torchparity.models.loaded import as_target


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def builder(library: str) -> ModuleType:
    """The module for a library, imported late because transformers takes seconds."""
    return importlib.import_module(f"torchparity.models.{'huggingface' if library == 'hf' else 'vision'}")


def check_name(text: str) -> None:
    """Refuse a library's model that does not exist."""
    name = names.split(text)
    if name.library == "hf":
        builder("hf").check_name(name.member)
    elif name.library:
        builder(name.library).check_name(name.library, name.member)


def locate(model: str, options: CaseOptions) -> tuple[Entry | None, CaseOptions]:
    """The entry that builds a TARGET, or None for a user's function. Hub ids and folders have real weights."""
    name = names.split(model)
    if name.library is None:
        return None, options
    if name.library == "hf":
        if not builder("hf").is_class_name(name.member):
            return builder("hf").hub_entry(name.member), replace(options, pretrained=True, reduced=False)
        if listed := catalogue.entries("huggingface").get(name.member):
            return listed, options
    return Entry.model_validate({"library": name.library, "architecture": name.member}), options


def count_parameters(entry: Entry, options: CaseOptions) -> int:
    """The size of a model, without allocating it."""
    with torch.device("meta"):
        module = builder(entry.library).construct(entry, replace(options, pretrained=False))
    return sum(parameter.numel() for parameter in module.parameters())


def build(entry: Entry, options: CaseOptions) -> Built:
    seed_everything(options.seed)
    built: Built = builder(entry.library).build(entry, options)
    return built


def load(model: str, options: CaseOptions) -> Built:
    entry, options = locate(model, options)
    if entry is not None:
        return build(entry, options)
    seed_everything(options.seed)
    function = names.resolve(names.split(model))
    if not callable(function) or isinstance(function, torch.nn.Module):
        raise UsageError(f"{model} must be a function that returns (module, args)")
    seed_everything(options.seed)
    return Built(as_target(function()))


def local_sources(modules_before: set[str]) -> dict[str, str]:
    """Hashes of the modules imported since then that belong to no installed package."""
    paths = sysconfig.get_paths()
    installed = (paths["stdlib"], paths["purelib"], paths["platlib"], str(Path(__file__).parents[1]))
    files = {vars(sys.modules[name]).get("__file__") for name in set(sys.modules) - modules_before if sys.modules[name]}
    own = sorted(file for file in files if file and not file.startswith(installed) and "-packages" not in file)
    found = (Path(file).absolute() for file in own if Path(file).is_file() and "_remote_module" not in file)
    return {near(path): digest(path) for path in found}  # Relative, since shards may run in other checkouts.
