"""From a TARGET, or a name in a suite, to a model with inputs."""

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
from torchparity.models.catalogue import Entry
from torchparity.models.recipe import Built, Recipe
from torchparity.models.subject import as_target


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


def locate(model: str, suite: str | None, recipe: Recipe) -> tuple[Entry | None, Recipe]:
    """The entry that builds a model, or None for a user's function. Hub ids and folders have real weights."""
    if suite:
        return catalogue.suite(suite)[model], recipe
    name = names.split(model)
    if name.library is None:
        return None, recipe
    if name.library == "hf":
        if not builder("hf").is_class_name(name.member):
            return builder("hf").hub_entry(name.member), replace(recipe, pretrained=True, reduced=False)
        if listed := catalogue.suite("huggingface").get(name.member):
            return listed, recipe
    return Entry.model_validate({"library": name.library, "architecture": name.member}), recipe


def count_parameters(entry: Entry, recipe: Recipe) -> int:
    """The size of a model, without allocating it."""
    with torch.device("meta"):
        module = builder(entry.library).construct(entry, replace(recipe, pretrained=False))
    return sum(parameter.numel() for parameter in module.parameters())


def load(model: str, suite: str | None, recipe: Recipe) -> Built:
    entry, recipe = locate(model, suite, recipe)
    seed_everything(recipe.seed)
    if entry is not None:
        built: Built = builder(entry.library).build(entry, recipe)
        return built
    function = names.resolve(names.split(model))
    if not callable(function) or isinstance(function, torch.nn.Module):
        raise UsageError(f"{model} must be a function that returns (module, args)")
    seed_everything(recipe.seed)
    return Built(as_target(function()), "user")


def local_sources(modules_before: set[str]) -> dict[str, str]:
    """Hashes of the modules imported since then that belong to no installed package."""
    paths = sysconfig.get_paths()
    installed = (paths["stdlib"], paths["purelib"], paths["platlib"], str(Path(__file__).parents[1]))
    files = {vars(sys.modules[name]).get("__file__") for name in set(sys.modules) - modules_before if sys.modules[name]}
    own = sorted(file for file in files if file and not file.startswith(installed) and "-packages" not in file)
    found = (Path(file).absolute() for file in own if Path(file).is_file() and "_remote_module" not in file)
    return {near(path): digest(path) for path in found}  # Relative, since shards may run in other checkouts.
