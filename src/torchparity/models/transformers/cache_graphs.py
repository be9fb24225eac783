"""A generative model of transformers as modules that take and return its cache as plain tensors.

Like the hub's ONNX decoders, they keep every key and value and leave a sliding window to the attention mask.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils

from torchparity.common.errors import UsageError
from torchparity.models.decoding import DECODER_IDS, EARLIER, Decoder, Prompt, positions_of, start_of

FIRST, STEP = "first step", "step"  # the names of the graphs
Slot = tuple[int, str, int]  # the layer, its attribute, and for a state of fixed size its number there
_FIXED = ("conv_states", "recurrent_states")


class _Wrapper(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, False
        self._accepted = frozenset(inspect.signature(model.forward).parameters)
        self._cache_name = next((n for n in ("cache", "past_key_values", "cache_params") if n in self._accepted), "")
        if not self._cache_name:
            raise UsageError(f"{type(model).__name__} takes no cache that --generate knows how to pass")

    def _logits(self, arguments: dict[str, Any], mask: Tensor, length: int, keep: int, cache: Any = None) -> Any:
        if "position_ids" in self._accepted and DECODER_IDS not in arguments:
            arguments["position_ids"] = positions_of(mask)[:, mask.shape[1] - length :]
        if "logits_to_keep" in self._accepted:
            arguments["logits_to_keep"] = keep
        arguments[self._cache_name] = cache
        return self.model(**arguments, use_cache=cache is not None)


class Uncached(_Wrapper):
    """The reference. Attention is causal, so one pass over the prompt and its continuation gives every step."""

    def forward(self, tokens: Tensor, **prompt: Tensor) -> Tensor:
        prompt.pop(EARLIER, None)
        (ids, mask), count = start_of(prompt), tokens.shape[1]
        ids, mask = torch.cat([ids, tokens[:, :-1]], 1), torch.cat([mask, torch.ones_like(tokens[:, :-1])], 1)
        whole = prompt | ({DECODER_IDS: ids} if DECODER_IDS in prompt else {"input_ids": ids, "attention_mask": mask})
        logits: Tensor = self._logits(whole, mask, ids.shape[1], count).logits
        return logits[:, -count:]


def _layer_kinds(config: Any) -> list[tuple[Any, int]]:
    """The class of each layer of the cache, and how many states of fixed size it has."""
    kinds = []
    for layer in cache_utils.DynamicCache(config=config).layers:
        grows, states = isinstance(layer, cache_utils.DynamicLayer), getattr(layer, "number_of_states", 0)
        if hasattr(layer, "compression_tails"):
            raise UsageError(f"--generate cannot pass a cache of {type(layer).__name__}")
        both, fixed = cache_utils.LinearAttentionAndFullAttentionLayer, cache_utils.LinearAttentionLayer
        kinds.append(
            ((both if states else cache_utils.DynamicLayer) if grows else fixed if states else type(layer), states)
        )
    return kinds


class _Cached(_Wrapper):
    keep = 1  # how many positions' logits to compute; 0 is all

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._kinds = _layer_kinds(model.config)
        self.slots: list[Slot] = []  # Those that a call fills are found by making one.

    def new_cache(self, tensors: Sequence[Tensor] = (), slots: Sequence[Slot] = (), cached: Any = None) -> Any:
        cache = cache_utils.DynamicCache()
        cache.layers = [kind(number_of_states=states) if states else kind() for kind, states in self._kinds]
        cache.layer_class_to_replicate = None
        for (index, name, number), tensor in zip(slots, tensors, strict=True):
            layer = cache.layers[index]
            layer.device, layer.dtype = tensor.device, tensor.dtype
            if name not in _FIXED:
                setattr(layer, name, tensor)
                layer.is_initialized = True
                continue
            getattr(layer, name)[number] = tensor.clone()  # The model writes to it.
            getattr(layer, f"is_{name}_initialized")[number] = layer.has_previous_state[number] = True
            layer.cumulative_length_linear = cached.clone()
            if name == _FIXED[0]:
                layer.conv_kernel_size[number] = tensor.shape[-1]
        return cache


def contents(cache: Any, slots: Sequence[Slot]) -> list[Tensor]:
    values = [getattr(cache.layers[index], name) for index, name, _ in slots]
    return [value[slot[2]] if slot[1] in _FIXED else value for slot, value in zip(slots, values, strict=True)]


def filled_slots(cache: Any) -> list[Slot]:
    slots = []
    for index, layer in enumerate(cache.layers):
        slots += [(index, name, 0) for name in ("keys", "values") if getattr(layer, name, None) is not None]
        for name in _FIXED:
            slots += [(index, name, n) for n, state in getattr(layer, name, {}).items() if state is not None]
    return slots


class Step(_Cached):
    """For a model without an encoder. Its first call gets an empty cache."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor, past: list[Tensor]) -> dict[str, Any]:
        cached = torch.ones_like(attention_mask[0]).sum() - 1 if self.is_recurrent else None
        cache = self.new_cache(past, self.slots, cached)
        attends = any(name not in _FIXED for _, name, _ in self.slots)
        arguments = {"input_ids": input_ids, "attention_mask": attention_mask if attends else attention_mask[:, -1:]}
        logits = self._logits(arguments, attention_mask, input_ids.shape[1], self.keep, cache).logits
        return {"logits": logits[:, -1:], "present": contents(cache, self.slots)}

    @property
    def is_recurrent(self) -> bool:
        return any(name in _FIXED for _, name, _ in self.slots)

    def first_contents(self, ids: Tensor) -> list[Tensor]:
        """The cache after these tokens, as the model fills it from nothing."""
        cache, mask = self.new_cache(), torch.ones_like(ids)
        self._logits({"input_ids": ids, "attention_mask": mask}, mask, ids.shape[1], 1, cache)
        self.slots = filled_slots(cache)
        return contents(cache, self.slots)


class FirstStep(_Cached):
    """The encoder and the decoder's first step, which also gives the keys and values of cross-attention."""

    def forward(self, **prompt: Tensor) -> dict[str, Any]:
        own, cross = self.new_cache(), self.new_cache()
        output = self._logits(
            dict(prompt), prompt[DECODER_IDS], 0, self.keep, cache_utils.EncoderDecoderCache(own, cross)
        )
        slots = [(index, name, 0) for index in range(len(self._kinds)) for name in ("keys", "values")]
        found = {"present": contents(own, slots), "cross": contents(cross, slots)}
        return {"logits": output.logits[:, -1:], "encoded": output.encoder_last_hidden_state} | found


class LaterStep(_Cached):
    def forward(
        self, input_ids: Tensor, past: list[Tensor], cross: list[Tensor], encoded: Tensor, mask: Tensor | None = None
    ) -> dict[str, Any]:
        slots = [(index, name, 0) for index in range(len(self._kinds)) for name in ("keys", "values")]
        own = self.new_cache(past, slots)
        cache = cache_utils.EncoderDecoderCache(own, self.new_cache(cross, slots))
        arguments = {DECODER_IDS: input_ids, "encoder_outputs": _encoder_output(encoded), "attention_mask": mask}
        return {"logits": self._logits(arguments, input_ids, 1, 1, cache).logits, "present": contents(own, slots)}


def _encoder_output(encoded: Tensor) -> Any:
    from transformers.modeling_outputs import BaseModelOutput

    return BaseModelOutput(last_hidden_state=encoded)


class StepDecoder(Decoder):
    """A state of fixed size is updated by a loop over the prompt, which a graph would unroll. So it gets one token."""

    def __init__(self, call: Callable[..., Any], step: Step, template: Sequence[Tensor]) -> None:
        self._call, self._template, self.takes_one_token = call, template, step.is_recurrent
        self._is_fixed = [name in _FIXED for _, name, _ in step.slots]

    def advance(self, prompt: Prompt, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        past = cache or [
            like.new_zeros(len(ids), *(like.shape[1:] if fixed else (*like.shape[1:-2], 0, like.shape[-1])))
            for like, fixed in zip(self._template, self._is_fixed, strict=True)
        ]
        output = self._call(input_ids=ids, attention_mask=mask, past=past)
        present, is_real = list(output["present"]), mask[:, -1].bool()
        for index, fixed in enumerate(self._is_fixed):
            if fixed and not is_real.all():  # Padding leaves a state as it is.
                rows = is_real.view(-1, *[1] * (past[index].dim() - 1)).to(present[index].device)
                present[index] = present[index].where(rows, past[index].to(present[index].device))
        return output["logits"], present


class EncoderDecoder(Decoder):
    def __init__(self, calls: Mapping[str, Callable[..., Any]]) -> None:
        self._calls = calls

    def advance(self, prompt: Prompt, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        if cache is None:
            output = self._calls[FIRST](**prompt)
            cache = {name: output[name] for name in ("cross", "encoded")}
            cache |= {"mask": prompt["attention_mask"]} if "attention_mask" in prompt else {}
        else:
            output = self._calls[STEP](input_ids=ids, **cache)
        return output["logits"], cache | {"past": output["present"]}
