"""The model and the batches that every configuration starts from."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchparity.common.errors import UsageError
from torchparity.data import images
from torchparity.models import loading, names, tree
from torchparity.models.case_options import CaseOptions
from torchparity.models.fingerprint import raw_bytes
from torchparity.models.suites.catalogue import Entry
from torchparity.models.vision import image_models
from torchparity.results.record import Case
from torchparity.workflows.amp.options import DEFAULT_STEPS
from torchparity.workflows.amp.plan import SMALL_MODEL, target

_SMALL_SHAPE, _SMALL_WIDTH, _SMALL_CLASSES = (3, 16, 16), 16, 10


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(_convolution(width, width), nn.ReLU(), _convolution(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.body(x))


def _convolution(channels: int, width: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels, width, 3, stride, padding=1, bias=False), nn.BatchNorm2d(width))


def small_resnet(classes: int = _SMALL_CLASSES) -> nn.Module:
    width = _SMALL_WIDTH
    return nn.Sequential(
        *(_convolution(3, width, 2), nn.ReLU(), _Block(width)),
        *(_convolution(width, 2 * width, 2), nn.ReLU(), _Block(2 * width)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, classes)),
    )


def class_scores(output: Any) -> Tensor:
    """A model's first output tensor. Inception's later ones belong to its auxiliary heads."""
    first = next((leaf for leaf in tree.leaves(output, "").values() if isinstance(leaf, Tensor)), None)
    if first is None or first.dim() != 2:
        raise UsageError("the model must be an image classifier, whose first output is (batch, classes)")
    return first


def fingerprint(tensors: Iterable[Tensor]) -> str:
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(raw_bytes(tensor))
    return total.hexdigest()[:32]


class Workload:
    """Process ``rank`` of ``nproc`` gets the same weights as the others, and batches of its own."""

    def __init__(self, case: Case, rank: int = 0) -> None:
        self.seed, self.rank = int(case.variant.get("seed", 0)), rank
        self.steps, self.nproc = int(case.variant.get("steps", DEFAULT_STEPS)), int(case.variant.get("nproc", 1))
        self.batch_size = case.batch_size or 1
        self._files: list[tuple[Path, str]] = []
        if "dataset" in case.variant:
            root = Path(str(case.variant["dataset"]))
            listed = images.labelled(images.split_folder(root, images.TRAIN_NAMES) or root, {})
            order = torch.randperm(len(listed), generator=torch.Generator().manual_seed(self.seed))
            self._files = [listed[index] for index in order.tolist()]
        self._labels = {name: index for index, name in enumerate(sorted({name for _, name in self._files}))}
        self.module, self.shape, self.weights = self._build(case.model)
        if self._files and self.shape[0] not in (1, 3):
            raise UsageError(f"{case.model} takes {self.shape[0]} channels, and images from a folder have 1 or 3")
        with torch.no_grad():
            self.classes = class_scores(self.module.eval()(torch.zeros(1, *self.shape))).shape[1]
        if len(self._labels) > self.classes:
            raise UsageError(f"the data set has {len(self._labels)} classes, and {case.model} only {self.classes}")
        self._batches = [self._make_batch(step) for step in range(min(self.steps, DEFAULT_STEPS))]
        self.fingerprint = fingerprint([*self.module.state_dict().values(), *self._batches[0]])

    def _build(self, model: str) -> tuple[nn.Module, tuple[int, ...], str | None]:
        loading.seed_everything(self.seed)
        if model == SMALL_MODEL:
            return small_resnet(max(_SMALL_CLASSES, len(self._labels))), _SMALL_SHAPE, "seeded"
        name, options = names.split(target(model)), CaseOptions(seed=self.seed)
        loading.check_name(target(model))
        if name.library in ("timm", "torchvision"):
            entry = Entry.model_validate({"library": name.library, "architecture": name.member})
            module = image_models.construct(entry, options)
            return module, image_models.image_shape(entry, module), "seeded"
        built = loading.load(target(model), options)
        example = [*built.target.args, *built.target.kwargs.values()]
        if len(example) != 1 or not isinstance(example[0], Tensor) or example[0].dim() != 4:
            raise UsageError(
                f"{model} must be an image classifier, whose one input is (batch, channels, height, width)"
            )
        return built.target.module.cpu().float(), tuple(example[0].shape[1:]), built.weights

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        return self._batches[step] if step < len(self._batches) else self._make_batch(step)

    def _make_batch(self, step: int) -> tuple[Tensor, Tensor]:
        number = step * self.nproc + self.rank
        if not self._files:
            generator = torch.Generator().manual_seed(self.seed + 7919 * (number + 1))
            pixels = torch.randn(self.batch_size, *self.shape, generator=generator)
            return pixels, torch.randint(self.classes, (self.batch_size,), generator=generator)
        chosen = [self._files[(number * self.batch_size + i) % len(self._files)] for i in range(self.batch_size)]
        pixels = torch.stack([images.to_tensor(images.read(path), self.shape) for path, _ in chosen])
        return pixels, torch.tensor([self._labels[name] for _, name in chosen])
