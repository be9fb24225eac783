"""The sentence embedding of a model that was saved by sentence-transformers, from that library's config files."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers.utils.hub import cached_file

from torchparity.common.errors import UsageError, describe

OUTPUT, _TOKENS = "sentence_embedding", "last_hidden_state"
_ALIASES = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "weightedmean_tokens": "weightedmean"}


def _at(tokens: Tensor, places: Tensor) -> Tensor:
    return tokens.take_along_dim(places[:, None], 1)[:, 0]


def _mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1)


def _numbered(mask: Tensor) -> Tensor:
    return mask * mask.cumsum(1)


# Of the tokens as [batch, position, feature] and their mask as [batch, position, 1]. Old configs imply this order.
_MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, mask: _at(tokens, mask.argmax(1)),
    "max": lambda tokens, mask: tokens.masked_fill(mask == 0, -1e9).amax(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda tokens, mask: _mean(tokens, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda tokens, mask: _mean(tokens, _numbered(mask)),
    "lasttoken": lambda tokens, mask: _at(tokens, _numbered(mask).argmax(1)),
}


Layer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Pooling:
    """A ``postprocess`` that adds ``sentence_embedding`` to the model's outputs."""

    modes: list[str]
    later: list[tuple[str, Layer]]  # the modules that follow, with their kinds

    def __call__(self, output: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
        tokens = output.get(_TOKENS)
        if tokens is None:
            return dict(output)
        mask = inputs.get("attention_mask", tokens.new_ones(tokens.shape[:2]))[..., None].float()
        pooled = torch.cat([_MODES[mode](tokens.float(), mask) for mode in self.modes], -1)
        for _, layer in self.later:
            pooled = layer(pooled)
        return {OUTPUT: pooled, **output}

    def attach(self, module: nn.Module, in_file: Collection[str]) -> None:
        """For a file that does the pooling itself: the model then returns the embedding, and what else the file has."""
        kept = {*in_file, _TOKENS} if len(in_file) > 1 else in_file

        def pool(module: nn.Module, args: Any, kwargs: Any, output: Any) -> dict[str, Any]:
            outputs = self(output, kwargs)
            outputs[OUTPUT] = outputs[OUTPUT].to(outputs[_TOKENS].dtype)
            return {name: value for name, value in outputs.items() if name in kept}

        module.register_forward_hook(pool, with_kwargs=True)

    def is_defined_for(self, attention_mask: Tensor, **others: Any) -> bool:
        """Releases of the library differ on an empty text, and on where a text with left padding begins."""
        has_gaps = (attention_mask.diff() > 0).any()
        return bool(attention_mask.any(1).all() and not (has_gaps and {"cls", "weightedmean"} & {*self.modes}))

    @property
    def notes(self) -> list[str]:
        steps = ", ".join([*self.modes, *(kind for kind, _ in self.later)])
        return [f"{OUTPUT} is the model's own pooling ({steps}) of each side's tokens"]


def _file(saved_at: str, name: str) -> str | None:
    try:
        return cached_file(saved_at, name)
    except OSError:  # It was saved without one.
        return None


def _config(saved_at: str, name: str) -> Any:
    file = _file(saved_at, name)
    try:
        return json.loads(Path(file).read_bytes()) if file else None
    except ValueError as error:
        raise UsageError(f"{name} of {saved_at} is no JSON: {error}") from None


def _weights(saved_at: str, folder: str) -> dict[str, Tensor]:
    file = _file(saved_at, f"{folder}/model.safetensors")
    if file:
        return safetensors.torch.load_file(file)
    file = _file(saved_at, f"{folder}/pytorch_model.bin")
    if not file:
        raise ValueError("its weights are missing")
    return dict(torch.load(file, "cpu", weights_only=True))


def _dense(config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Layer:
    package, _, name = config.get("activation_function", "torch.nn.Tanh").rpartition(".")
    if not package.startswith("torch.nn"):
        raise ValueError(f"its activation {package}.{name} is not one of torch.nn")
    activation = getattr(nn, name)().eval()

    def linear(x: Tensor, name: str) -> Tensor:
        bias = weights.get(f"{name}.bias")
        return x @ weights[f"{name}.weight"].to(x).T + (0 if bias is None else bias.to(x))

    def dense(x: Tensor) -> Tensor:
        result: Tensor = activation(linear(x, "linear"))
        if not config.get("use_residual"):
            return result
        return result + (linear(x, "residual") if "residual.weight" in weights else x)

    return dense


def _layer(saved_at: str, kind: str, folder: str) -> Layer:
    config = _config(saved_at, f"{folder}/config.json") or {}
    if {config.get(f"module_{end}_name") or OUTPUT for end in ("input", "output")} != {OUTPUT}:
        raise ValueError(f"it does not work on {OUTPUT}")
    if kind == "Normalize":
        return nn.functional.normalize
    if kind == "Dropout":
        return nn.Identity()
    if kind == "Dense":
        return _dense(config, _weights(saved_at, folder))
    if kind != "LayerNorm":
        raise ValueError("torchparity does not know it")
    weights = _weights(saved_at, folder)
    scale, shift = weights["norm.weight"], weights["norm.bias"]
    return lambda x: nn.functional.layer_norm(x, scale.shape, scale.to(x), shift.to(x))


def of(saved_at: str, *, is_needed: bool) -> Pooling | None:
    """A module that cannot be applied is an error where the embedding is needed. Otherwise there is no embedding."""
    modules = _config(saved_at, "modules.json") or []
    kinds = [re.sub(r"^sentence_transformers\..*\.", "", module["type"]) for module in modules]
    if "Pooling" not in kinds:
        return None
    place = kinds.index("Pooling")
    name = f"{modules[place]['path']}/config.json"
    config = _config(saved_at, name) or {}
    modes = config.get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in config if _is_on(config, key)]
    modes = [_ALIASES.get(mode, mode) for mode in ([modes] if isinstance(modes, str) else modes)]
    if not modes or not set(modes) <= _MODES.keys():
        raise UsageError(f"{name} of {saved_at} is missing or names no known pooling; use Target(postprocess=...)")
    later = []
    for index, kind in enumerate(kinds):
        try:
            if index > place:
                later.append((kind, _layer(saved_at, kind, modules[index]["path"])))
            elif 0 < index < place:
                raise ValueError("it comes before the pooling")
        except Exception as error:
            if not is_needed:
                return None
            raise UsageError(
                f"the module {kind} of {saved_at} cannot be applied ({describe(error, 200)}), so its {OUTPUT} cannot "
                "be judged; write a target that applies it, as with Target(postprocess=...)"
            ) from None
    return Pooling(modes if config.get("pooling_mode") else sorted(modes, key=list(_MODES).index), later)


def _is_on(config: Mapping[str, Any], key: str) -> bool:
    return key.startswith("pooling_mode_") and bool(config[key])
