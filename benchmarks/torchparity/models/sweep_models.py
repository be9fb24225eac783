"""Building a model for the sweep: with its weights, or as an outline that has shapes and no values."""

import importlib.util
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from torchparity.errors import UsageError
from torchparity.models import conditioning, loading, names, sweep_catalogue, vision
from torchparity.models.catalogue import Entry
from torchparity.models.dynamic import BATCH
from torchparity.models.recipe import Built, Recipe
from torchparity.models.subject import as_target
from torchparity.models.sweep_catalogue import SweepEntry
from torchparity.models.target import Axis, Target


class OneBoxAnImage(nn.Module):
    """A detector that is called with images alone. Training needs ground truth, so each image gets one box."""

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: torch.Tensor) -> Any:
        if not self.training:
            return self.detector(list(images))
        height, width = images.shape[-2:]
        box = torch.tensor([[width / 4, height / 4, width * 3 / 4, height * 3 / 4]], device=images.device)
        truth = {"boxes": box, "labels": torch.ones(1, dtype=torch.long, device=images.device)}
        return self.detector(list(images), [truth] * len(images))


def check_name(model: str) -> None:
    """Refuse a model that does not exist, or whose library is not installed."""
    entry = sweep_catalogue.models().get(model)
    if entry is None:
        loading.check_name(model)
    elif entry.library == "torchaudio" and not importlib.util.find_spec("torchaudio"):
        raise UsageError("this model needs torchaudio, which is not installed")


def build(model: str, recipe: Recipe) -> Built:
    """The model with weights, and with the inputs of a small batch."""
    entry = sweep_catalogue.models().get(model)
    if entry is None:
        return loading.load(model, None, recipe)
    loading.seed_everything(recipe.seed)
    module, generator = _construct(entry, recipe), recipe.generator()
    example, other = (_inputs(entry, module, recipe, generator) for _ in range(2))
    conditioning.randomise_constants(module, generator)
    if entry.library == "torchvision":
        conditioning.calibrate(module, example[0])
    return Built(replace(_target(entry, module, example), more_inputs=[other]), "seeded")


def outline(model: str, recipe: Recipe) -> Target:
    """What ``build`` gives, with its weights on the meta device."""
    if entry := sweep_catalogue.models().get(model):
        with torch.device("meta"):
            module = _construct(entry, recipe)
        return _target(entry, module, _inputs(entry, module, recipe, recipe.generator()))
    listed, recipe = loading.locate(model, None, recipe)
    if listed is None:
        function = names.resolve(names.split(model))  # What its file makes on import has to stay real.
        with torch.device("meta"):
            return as_target(function())
    if listed.library == "hf":
        return _transformers_outline(listed, recipe)
    with torch.device("meta"):
        module = vision.construct(listed, recipe)
        return Target(module, (torch.empty(recipe.batch_size, *vision.image_shape(listed, module)),))


def _transformers_outline(entry: Entry, recipe: Recipe) -> Target:
    import transformers

    from torchparity.models import huggingface

    config = transformers.AutoConfig.from_pretrained(entry.hub) if recipe.pretrained else None
    with torch.device("meta"):
        if config is None:
            module = huggingface.construct(entry, recipe)
        else:
            kind = getattr(transformers, entry.architecture)
            module = getattr(kind, "from_config", kind)(config).float()
    length = huggingface.seq_len(entry, recipe, module.config)
    return Target(module, (), huggingface.inputs(module, recipe, length, recipe.generator()))


def _construct(entry: SweepEntry, recipe: Recipe) -> nn.Module:
    if entry.library in ("torch", "torchaudio"):
        home = nn if entry.library == "torch" else importlib.import_module("torchaudio.models")
        module: nn.Module = getattr(home, entry.architecture)(**entry.config)
        return module
    listed = Entry.model_validate(entry.model_dump(include={"library", "architecture", "config"}))
    module = loading.builder(entry.library).construct(listed, recipe)
    return OneBoxAnImage(module) if ".detection." in type(module).__module__ else module


def _inputs(entry: SweepEntry, module: Any, recipe: Recipe, generator: torch.Generator) -> tuple[torch.Tensor, ...]:
    batch = recipe.batch_size
    if entry.seq_len:
        first_word = module.config.pad_token_id + 1
        shape = (batch, recipe.seq_len or entry.seq_len)
        return (torch.randint(first_word, module.config.vocab_size, shape, generator=generator),)
    shapes = [(*sample[: entry.batch_dim], batch, *sample[entry.batch_dim :]) for sample in entry.inputs]
    tensors = tuple(
        conditioning.images(shape, generator) if len(shape) == 4 else torch.randn(shape, generator=generator)
        for shape in shapes
    )
    return (*tensors, torch.full((batch,), shapes[0][1])) if entry.library == "torchaudio" else tensors


def _target(entry: SweepEntry, module: nn.Module, example: tuple[torch.Tensor, ...]) -> Target:
    batch = Axis(BATCH, dict.fromkeys(range(len(example)), entry.batch_dim))
    return Target(module, example, dynamic_axes=[batch], probes=False)
