"""From a TARGET, or an entry of a catalogue, to a model with inputs."""

import importlib
from contextlib import suppress
from dataclasses import replace
from types import ModuleType

import torch

from torchparity.common.errors import UsageError
from torchparity.hardware import devices
from torchparity.models import fingerprint, kernelbench, names
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.loaded import as_target
from torchparity.models.suites import catalogue
from torchparity.models.suites.catalogue import Entry
from torchparity.models.target import Target
from torchparity.models.transformers import hub
from torchparity.results import provenance

_BUILT_IN = ", built in "  # Its weights then have another hash.


def seed_everything(seed: int) -> None:
    devices.seed(seed)


def builder(library: str) -> ModuleType:
    """The module for a library, imported late because transformers takes seconds."""
    home = "transformers.huggingface" if library == "hf" else "vision.image_models"
    return importlib.import_module(f"torchparity.models.{home}")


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
        if not hub.is_class_name(name.member):
            return builder("hf").hub_entry(name.member), replace(options, pretrained=True, reduced=False)
        if listed := catalogue.entries("huggingface").get(name.member):
            return listed, options
    return Entry.model_validate({"library": name.library, "architecture": name.member}), options


def count_parameters(entry: Entry, options: CaseOptions) -> int:
    """The size of a model, without allocating it. 0 where that is unknown."""
    if entry.library == "hf" and options.pretrained and entry.hub:
        return int(builder("hf").count_saved(entry))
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
        built = build(entry, options)
        hashed = Target(built.generation.model) if built.generation else built.target
    else:
        seed_everything(options.seed)
        with provenance.users_code():
            built = _users_own(model, options.seed)
        hashed = built.target
        if options.generate and not built.target.feedback:
            from torchparity.models.transformers import generation

            built = generation.build(built.target.module, "user", options)
    # Seeded weights follow from the packages' versions.
    if provenance.is_recording() and built.weights != "seeded" and not (entry and options.reduced):
        name = f"{model}{_BUILT_IN}{options.built_in}" if entry and options.built_in else model
        provenance.note(provenance.MODEL + name, _fingerprint(hashed, with_inputs=entry is None))
    return built


def _users_own(model: str, seed: int) -> Built:
    name = names.split(model)
    if name.is_kernelbench:
        return kernelbench.build(name, seed)
    function = names.resolve(name)
    if not callable(function) or isinstance(function, torch.nn.Module):
        raise UsageError(f"{model} must be a function that returns (module, args)")
    seed_everything(seed)
    return Built(as_target(function()))


def current_fingerprint(source: str, seed: int) -> str:
    """What ``load`` would record for this source now."""
    model, _, dtype = source.removeprefix(provenance.MODEL).partition(_BUILT_IN)
    with suppress(Exception, SystemExit):  # A model that no longer loads has changed too.
        load(model, CaseOptions(seed=seed, pretrained=True, built_in=dtype or None))
    return provenance.recorded().get(source, "")


def _fingerprint(target: Target, *, with_inputs: bool) -> str:
    """Of the model as the target function returned it."""
    settings = repr([target.dynamic_axes, target.tolerance, target.probes, target.feedback]).replace("/", "")
    further = [target.args, target.kwargs, list(target.more_inputs), settings]
    return fingerprint.of_model(target.module, further if with_inputs else [])
