"""Folders of images, a subfolder for each class. Listing one does not import torch."""

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from torchparity.common.errors import UsageError, describe

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
TRAIN_NAMES = ("train", "training")
EVALUATION_NAMES = ("validation", "valid", "val", "dev", "eval", "test")  # in order of preference
MAX_FILES = 5_000_000
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def visible_files(folder: Path) -> list[Path]:
    """Every file under a folder, in an order that does not depend on the file system."""
    found: list[Path] = []
    for parent, children, files in os.walk(folder, followlinks=True):
        children[:] = sorted(name for name in children if not _is_hidden(name))
        found += [Path(parent, name) for name in sorted(files) if not _is_hidden(name)]
        if len(found) > MAX_FILES:
            raise UsageError(f"{folder} holds more than the limit of {MAX_FILES:,} files")
    return found


def split_folder(root: Path, names: tuple[str, ...]) -> Path | None:
    """The first of the subfolders with these names that exists, in any letter case."""
    present = {path.name.casefold(): path for path in root.iterdir() if path.is_dir()}
    return next((present[name] for name in names if name in present), None)


def labelled(folder: Path) -> list[tuple[Path, str]]:
    """The images of one split, each with the name of its class."""
    relative = [path.relative_to(folder) for path in visible_files(folder) if path.suffix.lower() in SUFFIXES]
    found = [(folder / path, path.parts[0]) for path in relative if len(path.parts) > 1]
    if not found:
        raise UsageError(f"{folder} has no images in class folders; the layout is CLASS/IMAGE.jpg, or train/CLASS/...")
    return found


def listing_digest(folder: Path) -> str:
    """A hash of the names and sizes of a folder's files. Reading all of ImageNet would take an hour."""
    total = hashlib.sha256()
    for path in visible_files(folder):
        total.update(os.fsencode(f"{path.relative_to(folder)}:{path.stat().st_size}\n"))
    return total.hexdigest()[:16]


def check(path: Path) -> None:
    """Refuse a file that does not begin like an image."""
    from PIL import Image

    try:
        Image.open(path).close()
    except Exception as error:
        raise UsageError(f"cannot read the image {path}: {describe(error, 100)}") from None


def read(path: Path) -> "Image":
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except Exception as error:
        raise UsageError(f"cannot read the image {path}: {describe(error, 100)}") from None


def to_tensor(image: "Image", shape: tuple[int, ...]) -> "Tensor":
    """The middle of an image at ``(channels, height, width)``, normalised. One channel is grey."""
    import numpy as np
    import torch
    from PIL import ImageOps

    channels, height, width = shape
    fitted = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (width, height))
    pixels = torch.from_numpy(np.array(fitted, dtype=np.float32) / 255).reshape(height, width, channels)
    return ((pixels - torch.tensor(_MEAN[:channels])) / torch.tensor(_DEVIATION[:channels])).permute(2, 0, 1)
