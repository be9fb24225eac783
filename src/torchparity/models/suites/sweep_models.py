"""Building a model for the sweep: with its weights, or as an outline that has shapes and no values."""

import importlib.util
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from torchparity.common.errors import UsageError
from torchparity.models import conditioning, loading, names
from torchparity.models.axis import Axis
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.dynamic import BATCH
from torchparity.models.loaded import as_target
from torchparity.models.suites import catalogue
from torchparity.models.suites.catalogue import Entry
from torchparity.models.target import Target
from torchparity.models.vision import image_models
from torchparity.results import provenance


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
    entry = catalogue.entries("sweep").get(model)
    if entry is None:
        loading.check_name(model)
    elif entry.library == "torchaudio" and not importlib.util.find_spec("torchaudio"):
        raise UsageError("this model needs torchaudio, which is not installed")


def build(model: str, options: CaseOptions) -> Built:
    """The model with weights, and with the inputs of a small batch."""
    entry = catalogue.entries("sweep").get(model)
    if entry is None:
        return loading.load(model, options)
    loading.seed_everything(options.seed)
    module, generator = _construct(entry, options), torch.Generator().manual_seed(options.seed)
    example, other = (_inputs(entry, module, options, generator) for _ in range(2))
    conditioning.randomise_constants(module, generator)
    if entry.library == "torchvision":
        conditioning.calibrate(module, example[0])
    return Built(replace(_target(entry, module, example), more_inputs=[other]), "seeded")


def outline(model: str, options: CaseOptions) -> Target:
    """What ``build`` gives, with its weights on the meta device."""
    if entry := catalogue.entries("sweep").get(model):
        with torch.device("meta"):
            module = _construct(entry, options)
        return _target(entry, module, _inputs(entry, module, options, torch.Generator().manual_seed(options.seed)))
    listed, options = loading.locate(model, options)
    if listed is None:
        function = names.resolve(names.split(model))  # What its file makes on import has to stay real.
        with torch.device("meta"), provenance.users_code():
            return as_target(function())
    if listed.library == "hf":
        return _transformers_outline(listed, options)
    with torch.device("meta"):
        module = image_models.construct(listed, options)
        return Target(module, (torch.empty(options.batch_size, *image_models.image_shape(listed, module)),))


def _transformers_outline(entry: Entry, options: CaseOptions) -> Target:
    import transformers

    from torchparity.models.transformers import huggingface

    config = transformers.AutoConfig.from_pretrained(entry.hub) if options.pretrained else None
    with torch.device("meta"):
        if config is None:
            module = huggingface.construct(entry, options)
        else:
            kind = getattr(transformers, entry.architecture)
            module = getattr(kind, "from_config", kind)(config).float()
    length = huggingface.seq_len(entry, options, module.config)
    return Target(module, (), huggingface.inputs(module, options, length, torch.Generator().manual_seed(options.seed)))


def _construct(entry: Entry, options: CaseOptions) -> nn.Module:
    if entry.library in ("torch", "torchaudio"):
        home = nn if entry.library == "torch" else importlib.import_module("torchaudio.models")
        module: nn.Module = getattr(home, entry.architecture)(**entry.config)
        return module
    module = loading.builder(entry.library).construct(entry, options)
    return OneBoxAnImage(module) if ".detection." in type(module).__module__ else module


def _inputs(entry: Entry, module: Any, options: CaseOptions, generator: torch.Generator) -> tuple[torch.Tensor, ...]:
    batch = options.batch_size
    if entry.library == "hf":
        first_word = module.config.pad_token_id + 1
        shape = (batch, options.seq_len or entry.seq_len)
        return (torch.randint(first_word, module.config.vocab_size, shape, generator=generator),)
    shapes = [(*sample[: entry.batch_dim], batch, *sample[entry.batch_dim :]) for sample in entry.inputs]
    tensors = tuple(
        conditioning.images(shape, generator) if len(shape) == 4 else torch.randn(shape, generator=generator)
        for shape in shapes
    )
    return (*tensors, torch.full((batch,), shapes[0][1])) if entry.library == "torchaudio" else tensors


def _target(entry: Entry, module: nn.Module, example: tuple[torch.Tensor, ...]) -> Target:
    batch = Axis(BATCH, dict.fromkeys(range(len(example)), entry.batch_dim))
    return Target(module, example, dynamic_axes=[batch], probes=False)
