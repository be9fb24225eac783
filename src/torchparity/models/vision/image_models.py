"""Image models from timm and torchvision."""

import functools
from typing import Any

import torch
from torch import nn

from torchparity.common.errors import UsageError, describe, unknown
from torchparity.models import conditioning, dynamic
from torchparity.models.built import MORE_INPUTS, Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.inputs import Inputs
from torchparity.models.suites.catalogue import Entry
from torchparity.models.target import Target
from torchparity.models.transformers import preprocessing
from torchparity.models.vision import reduction

_CALIBRATION_IMAGES = 2


def check_name(library: str, name: str) -> None:
    if library == "timm":
        import timm

        if not timm.is_model(name):
            raise unknown("timm model", name, timm.list_models())
    else:
        import torchvision

        if name not in (valid := torchvision.models.list_models()):
            raise unknown("torchvision model", name, valid)


def construct(entry: Entry, options: CaseOptions) -> nn.Module:
    """The architecture as its library initialises it, or with its published weights."""
    try:
        module = _timm(entry, options) if entry.library == "timm" else _torchvision(entry, options)
    except Exception as error:
        if options.pretrained:
            raise UsageError(f"no real weights for {entry.architecture}: {describe(error)}") from None
        raise
    if options.reduced:
        reduction.drop_repeats(module, image_shape(entry, module))
    return module


def _timm(entry: Entry, options: CaseOptions) -> Any:
    import timm

    return timm.create_model(entry.architecture, pretrained=options.pretrained, **entry.config)


def _torchvision(entry: Entry, options: CaseOptions) -> Any:
    import inspect

    import torchvision

    builder = torchvision.models.get_model_builder(entry.architecture)
    settings = dict(entry.config)
    if "weights_backbone" in inspect.signature(builder).parameters:
        settings["weights_backbone"] = None  # It would be downloaded even with weights=None.
    return builder(weights="DEFAULT" if options.pretrained else None, **settings)


def image_shape(entry: Entry, module: nn.Module) -> tuple[int, ...]:
    """The shape of one image, from the model's own config."""
    if entry.library == "timm":
        return tuple(module.pretrained_cfg["input_size"])  # type: ignore[index]
    side = 299 if entry.architecture == "inception_v3" else getattr(module, "image_size", 224)
    return (3, side, side)


def build(entry: Entry, options: CaseOptions) -> Built:
    if options.generate:
        raise UsageError(f"--generate needs a generative model of transformers, which {entry.architecture} is not")
    module, generator = construct(entry, options), torch.Generator().manual_seed(options.seed)
    shape = image_shape(entry, module)
    if not options.pretrained:
        conditioning.randomise_constants(module, generator)
        conditioning.calibrate(module, conditioning.images((_CALIBRATION_IMAGES, *shape), generator))
    batches: list[tuple[torch.Tensor]] = [
        (conditioning.images((options.batch_size, *shape), generator),) for _ in range(1 + MORE_INPUTS)
    ]
    example = Inputs.of(module, batches[0], {})
    usual_axes = functools.partial(dynamic.image_axes, module, example, example.arg_names[0])
    axes = usual_axes() if options.shapes == "dynamic" else []
    target = Target(module, batches[0], more_inputs=batches[1:], dynamic_axes=axes)
    preprocess = preprocessing.for_images(lambda sides: _transform(entry, module, sides))
    weights = "pretrained" if options.pretrained else "seeded"
    return Built(target, weights, has_varied_inputs=True, preprocess=preprocess, usual_axes=usual_axes)


def _transform(entry: Entry, module: nn.Module, sides: tuple[int, int] | None) -> Any:
    """What the model's published weights were evaluated with, perhaps for another height and width."""
    if entry.library == "timm":
        import timm

        config = timm.data.resolve_model_data_config(module)
        if sides:
            config["input_size"] = (config["input_size"][0], *sides)
        return timm.data.create_transform(**config)
    import torchvision

    transform = torchvision.models.get_model_weights(entry.architecture).DEFAULT.transforms()
    if sides and hasattr(transform, "crop_size"):
        transform.resize_size = [round(transform.resize_size[0] * max(sides) / transform.crop_size[0])]
        transform.crop_size = list(sides)
    elif sides:
        return torchvision.transforms.Compose([transform, torchvision.transforms.Resize(sides)])
    return transform
