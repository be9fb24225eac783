"""The sentence embedding of a model that was saved by sentence-transformers, from that library's config files."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils.hub import cached_file

from torchparity.common.errors import UsageError

_ALIASES = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "weightedmean_tokens": "weightedmean"}


def _at(tokens: Tensor, places: Tensor) -> Tensor:
    return tokens[torch.arange(len(tokens)), places[:, 0]]


def _mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1)


def _numbered(mask: Tensor) -> Tensor:
    return mask * torch.arange(1, mask.shape[1] + 1)[:, None]


# Of the tokens as [batch, position, feature] and their mask as [batch, position, 1]. Several are joined in this order.
_MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, mask: _at(tokens, mask.argmax(1)),
    "max": lambda tokens, mask: tokens.masked_fill(mask == 0, -1e9).amax(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda tokens, mask: _mean(tokens, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda tokens, mask: _mean(tokens, _numbered(mask)),
    "lasttoken": lambda tokens, mask: _at(tokens, _numbered(mask).argmax(1)),
}


@dataclass(frozen=True)
class Pooling:
    """A ``postprocess`` that adds ``sentence_embedding`` to the model's outputs."""

    modes: list[str]
    normalises: bool
    left_out: list[str]  # the later modules that are not applied, such as a dense layer

    def __call__(self, output: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
        tokens = output.get("last_hidden_state")
        if tokens is None:
            return dict(output)
        mask = inputs.get("attention_mask", torch.ones(tokens.shape[:2]))[..., None].float()
        pooled = torch.cat([_MODES[mode](tokens.float(), mask) for mode in self.modes], -1)
        return {"sentence_embedding": torch.nn.functional.normalize(pooled) if self.normalises else pooled, **output}

    @property
    def notes(self) -> list[str]:
        note = f"sentence_embedding is the model's own pooling ({', '.join(self.modes)}) of each side's tokens"
        return [note + (f", without its later modules ({', '.join(self.left_out)})" if self.left_out else "")]


def _config(saved_at: str, name: str) -> Any:
    try:
        file = cached_file(saved_at, name)
    except OSError:  # It was saved without one.
        return None
    try:
        return json.loads(Path(file).read_bytes()) if file else None
    except ValueError as error:
        raise UsageError(f"{name} of {saved_at} is no JSON: {error}") from None


def of(saved_at: str) -> Pooling | None:
    modules = _config(saved_at, "modules.json") or []
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if "Pooling" not in kinds:
        return None
    place = kinds.index("Pooling")
    name = f"{modules[place]['path']}/config.json"
    config = _config(saved_at, name) or {}
    modes = config.get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in config if _is_on(config, key)]
    modes = [_ALIASES.get(mode, mode) for mode in ([modes] if isinstance(modes, str) else modes)]
    if not modes or not set(modes) <= _MODES.keys():
        raise UsageError(f"{name} of {saved_at} is missing or names no known pooling; use Target(postprocess=...)")
    later = kinds[place + 1 :]
    return Pooling(sorted(modes, key=list(_MODES).index), "Normalize" in later, [k for k in later if k != "Normalize"])


def _is_on(config: Mapping[str, Any], key: str) -> bool:
    return key.startswith("pooling_mode_") and bool(config[key])
