"""The libraries' own ways from texts, images and sounds to their models' inputs."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from torchparity.common.errors import UsageError, describe
from torchparity.models.examples import Fit, Preprocess, Sound

_USUAL_LONGEST_TEXT = 512


def tokenizer_of(model: Any) -> Any:
    """None for a model that was saved without one. transformers would make up an empty tokenizer for it."""
    import transformers

    names = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json", "spiece.model")
    place = model.name_or_path
    if not place or (Path(place).is_dir() and not any(Path(place, name).exists() for name in names)):
        return None
    return transformers.AutoTokenizer.from_pretrained(place)


def _require(values: Sequence[Any], kinds: Any, wanted: str) -> None:
    if not isinstance(values[0], kinds):
        raise UsageError(f"the model takes {wanted}, which the data does not hold")


def for_transformers(model: Any, longest: int | None = None, example: Any = None) -> Preprocess:
    """``example`` is a batch of the arguments that the model is checked with."""
    import transformers

    main = model.main_input_name

    @functools.cache
    def processor() -> Any:
        kind = transformers.AutoImageProcessor if main == "pixel_values" else transformers.AutoFeatureExtractor
        try:
            found = tokenizer_of(model) if main == "input_ids" else kind.from_pretrained(model.name_or_path)
        except (OSError, ValueError) as error:
            raise UsageError(f"--data needs the model's preprocessing, which did not load: {describe(error)}") from None
        if found is None:
            raise UsageError("--data needs the model's tokenizer; save it beside the model, or name a hub id")
        return found

    def preprocess(values: Sequence[Any], fit: Fit) -> dict[str, torch.Tensor]:
        if main == "input_ids":
            batch = _texts(processor(), values, fit, longest)
        else:
            batch = (_images if main == "pixel_values" else _sounds)(processor(), values, fit)
        rows = len(values)
        if example and "position_ids" in example:
            batch["position_ids"] = torch.arange(batch[main].shape[1]).repeat(rows, 1)
        if example and "decoder_input_ids" in example:  # Its start token, and then a text's own tokens
            start = model.config.decoder_start_token_id or 0
            tokens = batch[main] if main == "input_ids" else example["decoder_input_ids"][:1].expand(rows, -1)
            batch["decoder_input_ids"] = torch.cat([torch.full((rows, 1), start), tokens[:, :-1]], 1)
        accepted = example or inspect.signature(model.forward).parameters
        return {name: value for name, value in batch.items() if name in accepted}

    return preprocess


def _texts(tokenizer: Any, values: Sequence[Any], fit: Fit, longest: int | None) -> dict[str, torch.Tensor]:
    _require(values, str | tuple, "text")
    fixed = fit.size("input_ids", 1)
    limit = fixed or min(filter(None, (fit.longest, longest or _USUAL_LONGEST_TEXT, tokenizer.model_max_length)))
    texts = [list(values)] if isinstance(values[0], str) else [list(each) for each in zip(*values, strict=True)]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"padding": "max_length" if fixed else "longest", "padding_side": "right", "return_token_type_ids": True}
    batch = tokenizer(*texts, truncation=True, max_length=limit, return_attention_mask=True, **options)
    if any(sum(mask) == limit for mask in batch["attention_mask"]):
        whole = tokenizer(*texts, verbose=False)["input_ids"]
        fit.count(f"texts were truncated to {limit} tokens", [len(row) > limit for row in whole])
    return {name: torch.from_numpy(np.array(value, dtype=np.int64)) for name, value in batch.items()}


def _images(processor: Any, values: Sequence[Any], fit: Fit) -> dict[str, torch.Tensor]:
    _require(values, Image, "images")
    sides = _other_sides(fit, "pixel_values", processor(values[0], return_tensors="pt")["pixel_values"])
    if sides is None:
        return dict(processor(list(values), return_tensors="pt"))
    height, width = sides
    options: dict[str, Any] = {"size": {"height": height, "width": width}}
    crop = getattr(processor, "crop_size", None) if getattr(processor, "do_center_crop", None) else None
    if crop:  # It resizes and then crops, so both steps grow by the same factor.
        factor = max(height / crop["height"], width / crop["width"])
        size = {key: round(side * factor) for key, side in dict(processor.size).items() if side}
        options = {"size": size, "crop_size": options["size"]}
    elif getattr(processor, "crop_pct", None):  # It makes a square with this side.
        options = {"size": {"shortest_edge": max(sides)}}
    batch = dict(processor(list(values), return_tensors="pt", **options))
    if batch["pixel_values"].shape[-2:] != sides:
        top, left = ((have - want) // 2 for have, want in zip(batch["pixel_values"].shape[-2:], sides, strict=True))
        if min(top, left) < 0:
            raise UsageError(f"the model's image processor cannot make the fixed {height}x{width}")
        batch["pixel_values"] = batch["pixel_values"][..., top : top + height, left : left + width].contiguous()
    return batch


def _other_sides(fit: Fit, name: str, usual: torch.Tensor) -> tuple[int, int] | None:
    """The height and width that the back end fixes, where the usual preprocessing gives others."""
    height, width = fit.size(name, -2), fit.size(name, -1)
    if not height or not width or usual.shape[-2:] == (height, width):
        return None
    fit.count(f"images were resized to the fixed {height}x{width}", [True] * fit.real)
    return height, width


def _sounds(extractor: Any, values: Sequence[Any], fit: Fit) -> dict[str, torch.Tensor]:
    from scipy.signal import resample_poly

    _require(values, Sound, "sound")
    rate, waves = extractor.sampling_rate, []
    fit.count("sounds were mixed down to one channel", [sound.samples.ndim > 1 for sound in values])
    fit.count(f"sounds were resampled to {rate} Hz", [sound.rate != rate for sound in values])
    for sound in values:
        wave, common = sound.samples.mean(1) if sound.samples.ndim > 1 else sound.samples, math.gcd(rate, sound.rate)
        waves.append(resample_poly(wave, rate // common, sound.rate // common).astype(np.float32))
    limit = getattr(extractor, "n_samples", None) or fit.size("input_values", 1)
    if limit:
        fit.count(f"sounds were truncated to {limit / rate:g} s", [len(wave) > limit for wave in waves])
    options = {"padding": "max_length", "max_length": limit, "truncation": True} if limit else {"padding": True}
    return dict(extractor(waves, sampling_rate=rate, return_tensors="pt", **options))


def for_images(transform: Callable[[tuple[int, int] | None], Callable[[Any], torch.Tensor]]) -> Preprocess:
    """``transform`` makes the function of one image, for a height and width or for the model's usual ones."""
    made = functools.cache(transform)

    def preprocess(values: Sequence[Any], fit: Fit) -> tuple[torch.Tensor]:
        _require(values, Image, "images")
        sides = _other_sides(fit, next(iter(fit.shapes), ""), made(None)(values[0]))
        return (torch.stack([made(sides)(image) for image in values]),)

    return preprocess
