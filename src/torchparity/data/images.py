"""Folders of images, a subfolder for each class. Listing one does not import torch."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchparity.common.errors import UsageError, describe

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
TRAIN_NAMES = ("train", "training")
EVALUATION_NAMES = ("validation", "valid", "val", "dev", "eval", "test")  # in order of preference
MAX_FILES = 5_000_000
_DEEP_MODES, _PHOTOMETRIC_TAG = ("I", "F"), 262  # Pillow's modes of more than 8 bits begin so.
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


def files_of(
    folder: Path, suffixes: tuple[str, ...], notes: dict[str, None], *, in_classes: bool = False
) -> list[Path]:
    """The files of these kinds, perhaps only those in subfolders. A note counts the others."""
    kept, others = list[Path](), list[Path]()
    for path in visible_files(folder):
        is_example = path.suffix.lower() in suffixes and not (in_classes and path.parent == folder)
        (kept if is_example else others).append(path)
    if others:
        reason = "of another kind or in no class's folder" if in_classes else "of another kind"
        notes[f"{len(others):,} file(s) {reason} were left out, such as {others[0]}"] = None
    return kept


def split_folder(root: Path, names: tuple[str, ...]) -> Path | None:
    """The first of the subfolders with these names that exists, in any letter case."""
    present = {path.name.casefold(): path for path in root.iterdir() if path.is_dir()}
    return next((present[name] for name in names if name in present), None)


def labelled(folder: Path, notes: dict[str, None]) -> list[tuple[Path, str]]:
    """The images of one split, each with the name of its class."""
    found = [(path, path.relative_to(folder).parts[0]) for path in files_of(folder, SUFFIXES, notes, in_classes=True)]
    if not found:
        raise UsageError(f"{folder} has no images in class folders; the layout is CLASS/IMAGE.jpg, or train/CLASS/...")
    return found


def listing_digest(folder: Path) -> str:
    """A hash of the names and sizes of a folder's files. Reading all of ImageNet would take an hour."""
    total = hashlib.sha256()
    for path in visible_files(folder):
        total.update(os.fsencode(f"{path.relative_to(folder)}:{path.stat().st_size}\n"))
    return total.hexdigest()[:16]


@contextmanager
def _opened(path: Path) -> Iterator["Image"]:
    from PIL import Image

    try:
        with Image.open(path) as image:
            yield image
    except Exception as error:
        cause = error if isinstance(error, UsageError) else describe(error, 100)
        raise UsageError(f"cannot read the image {path}: {cause}") from None


def check(path: Path) -> None:
    """Refuse a file that does not begin like an image, or whose values have no known range."""
    with _opened(path) as image:
        if image.mode.startswith(_DEEP_MODES):
            to_rgb(image)


def read(path: Path) -> "Image":
    with _opened(path) as image:
        return to_rgb(image)


def to_rgb(image: "Image") -> "Image":
    """As a viewer shows it: upright, in 8 bits, and on white, or on black if nothing would show on white."""
    from PIL import Image, ImageOps

    upright = ImageOps.exif_transpose(image)
    if image.mode.startswith(_DEEP_MODES):
        return Image.fromarray(_eight_bits(upright, image)).convert("RGB")
    if not image.mode.endswith(("A", "a")) and image.mode != "P" and "transparency" not in image.info:
        return upright.convert("RGB")
    layer = upright.convert("RGBA")
    on_white, on_black = (
        Image.alpha_composite(Image.new("RGBA", layer.size, colour), layer).convert("RGB")
        for colour in ("white", "black")
    )
    return on_black if on_white.getcolors(1) and not on_black.getcolors(1) else on_white


def _eight_bits(image: "Image", file: "Image") -> Any:
    """Pillow would clip these values to 255. Where the value of white is not certain, the image is refused."""
    import numpy as np

    values = np.asarray(image, dtype=np.float64)
    low, high, white = values.min(), values.max(), 1 if image.mode == "F" else 2**16 - 1
    is_32_bit = image.mode == "I" and file.format not in ("PNG", "PPM")
    has_fewer_bits = image.mode != "F" and 0 < high < 2**12  # as cameras and scanners store them
    if is_32_bit or has_fewer_bits or not 0 <= low <= high <= white:
        raise UsageError(
            f"its values run from {low:g} to {high:g}, and it does not say which is white; save it in 8 bits, "
            "in the whole range of 16 bits, or as floats from 0 to 1"
        )
    if getattr(file, "tag_v2", {}).get(_PHOTOMETRIC_TAG) == 0:  # In such a TIFF file, 0 is white.
        values = white - values
    return np.rint(values * 255 / white).astype(np.uint8)


def to_tensor(image: "Image", shape: tuple[int, ...]) -> "Tensor":
    """The middle of an image at ``(channels, height, width)``, normalised. One channel is grey."""
    import numpy as np
    import torch
    from PIL import ImageOps

    channels, height, width = shape
    fitted = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (width, height))
    pixels = torch.from_numpy(np.array(fitted, dtype=np.float32) / 255).reshape(height, width, channels)
    return ((pixels - torch.tensor(_MEAN[:channels])) / torch.tensor(_DEVIATION[:channels])).permute(2, 0, 1)
