"""``--generate`` for a model of transformers."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from torchparity.common.errors import UsageError
from torchparity.models import tree
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.decoding import DECODER_IDS, TOKENS, Decoder, Graph, Prompt, greedy
from torchparity.models.examples import Fit
from torchparity.models.target import Target
from torchparity.models.transformers import cache_graphs, preprocessing
from torchparity.models.transformers.cache_graphs import FIRST, STEP
from torchparity.models.transformers.prompts import Prompts, rope_kinds

# Tracers take a size of 1 for a constant, and two equal sizes for one.
_TRACED_ROWS, _TRACED_TOKENS, _TRACED_PAST = 2, 3, 5


class HfGeneration:
    def __init__(self, model: Any, options: CaseOptions) -> None:
        self.given, model = model, _without_peft(model)
        self.model, self.count = model, options.new_tokens
        self._tokenizer = preprocessing.tokenizer_of(model)
        self.prompts = Prompts(model, self._tokenizer, self.count, options.seed)
        self._has_encoder = model.config.is_encoder_decoder
        config = model.config.get_text_config(decoder=True)
        kinds, pad = rope_kinds(config), getattr(config, "pad_token_id", None)
        self.pad = pad if pad in range(config.vocab_size) and pad != getattr(config, "eos_token_id", None) else None
        self.depends_on_length = bool(kinds & {"dynamic", "longrope"})
        self.unchecked = self.prompts.unchecked
        self._modules: dict[str, Any] = (
            {FIRST: cache_graphs.FirstStep(model), STEP: cache_graphs.LaterStep(model)}
            if self._has_encoder
            else {STEP: cache_graphs.Step(model)}
        )
        self._template: list[Tensor] = []
        self._batch: Prompt = {}

    def inputs(self, convert: Callable[[Prompt], Prompt]) -> dict[str, dict[str, Tensor]]:
        if not self._has_encoder:
            ids = torch.arange(1, 1 + _TRACED_ROWS * _TRACED_PAST, device=self.model.device).view(_TRACED_ROWS, -1)
            self._template = self._modules[STEP].first_contents(ids)
        prompts = [(name, convert(each)) for name, each in self.prompts.covering(fed_singly=self._is_recurrent)]
        self._batch = prompts[1][1]
        return {name: self.with_tokens(prompt) for name, prompt in prompts}

    @property
    def _is_recurrent(self) -> bool:
        return not self._has_encoder and self._modules[STEP].is_recurrent

    def with_tokens(self, prompt: Prompt) -> dict[str, Tensor]:
        with torch.no_grad():
            return {**prompt, TOKENS: greedy(self.decoder().run(prompt, self.count, pad=self.pad), self.pad)}

    def decoder(self, calls: Mapping[str, Callable[..., Any]] | None = None) -> Decoder:
        calls = calls or self._modules
        if self._has_encoder:
            return cache_graphs.EncoderDecoder(calls)
        return cache_graphs.StepDecoder(calls[STEP], self._modules[STEP], self._template)

    def decoder_of(self, model: Callable[..., Any]) -> Decoder:
        twins = {name: copy.copy(wrapper) for name, wrapper in self._modules.items()}
        for twin in twins.values():
            twin._modules = {}  # A shallow copy shares this with its original.
            twin.model = _without_peft(model)
        return self.decoder(twins)

    def graphs(self) -> Sequence[Graph]:
        with torch.no_grad():
            return list(self._encoder_graphs()) if self._has_encoder else [self._step_graph()]

    def _graph(self, name: str, example: dict[str, Any], lengths: Mapping[str, tuple[int, str]]) -> Graph:
        """``lengths`` gives the dimension and name of a second axis, by argument or by tensor."""
        axes = {}
        for argument, value in example.items():
            for path, tensor in tree.leaves(value, argument).items():
                dim, axis = lengths.get(path) or lengths.get(argument) or (0, "batch")
                axes[path] = {0: "batch", dim % tensor.dim(): axis}
        return Graph(name, self._modules[name], example, self._modules[name](**example), axes)

    def _step_graph(self) -> Graph:
        length = 1 if self._is_recurrent else _TRACED_TOKENS
        ids = torch.arange(2, 2 + _TRACED_ROWS * length, device=self.model.device).view(_TRACED_ROWS, -1)
        mask = ids.new_ones(_TRACED_ROWS, _TRACED_PAST + length)
        mask[0, 0] = 0
        lengths = {"attention_mask": (1, "total")} | ({} if self._is_recurrent else {"input_ids": (1, "sequence")})
        slots = enumerate(self._modules[STEP].slots)
        lengths |= {f"past[{index}]": (-2, "past") for index, slot in slots if slot[1] in ("keys", "values")}
        past = [tensor.clone(memory_format=torch.contiguous_format) for tensor in self._template]
        return self._graph(STEP, {"input_ids": ids, "attention_mask": mask, "past": past}, lengths)

    def _encoder_graphs(self) -> Iterator[Graph]:
        is_text = "input_ids" in self._batch
        yield self._graph(FIRST, dict(self._batch), dict.fromkeys(("input_ids", "attention_mask"), (1, "source")))
        source = {"encoded": (1, "source"), "mask": (1, "source"), "cross": (-2, "source")} if is_text else {}
        ids, cache = self._batch[DECODER_IDS][:, -1:].contiguous(), None
        for _ in range(_TRACED_PAST + 1):
            _, cache = self.decoder().advance(self._batch, ids, ids, cache)
        example = tree.rebuild({"input_ids": ids, **(cache or {})}, "", lambda _, tensor: tensor.contiguous())
        yield self._graph(STEP, example, source | {"past": (-2, "past")})

    def cache_shapes(self) -> dict[tuple[int, str], tuple[int, ...]]:
        if not self._has_encoder:
            slots = zip(self._modules[STEP].slots, self._template, strict=True)
            return {(layer, kind): tuple(tensor.shape) for (layer, kind, _), tensor in slots}
        with torch.no_grad():
            tensors = self._modules[FIRST](**self._batch)["present"]
        return {(n // 2, "values" if n % 2 else "keys"): tuple(tensor.shape) for n, tensor in enumerate(tensors)}

    def generate(self, prompt: Prompt, count: int) -> None:
        """Greedy and with no end token, as the back end runs.

        The model's own settings, such as ``repetition_penalty``, would give only eager more work. ``generate`` fills
        whatever it is not given from them, so they are put aside.
        """
        start = int(prompt[DECODER_IDS][0, 0]) if self._has_encoder else None
        plain = transformers.GenerationConfig(max_new_tokens=count, pad_token_id=0, decoder_start_token_id=start)
        own, self.model.generation_config = self.model.generation_config, plain
        try:
            transformers.GenerationMixin.generate(self.model, **prompt)
        finally:
            self.model.generation_config = own

    def text(self, tokens: Tensor) -> str:
        return repr(self._tokenizer.decode(tokens.tolist())) if self._tokenizer else str(tokens.tolist())

    def preprocess(self, values: Sequence[Any], fit: Fit) -> dict[str, Tensor]:
        """Examples of ``--data``, as prompts."""
        if not isinstance(values[0], str):
            batch = preprocessing.for_transformers(self.model)(values, fit)
            return self.prompts.started({self.model.main_input_name: batch[self.model.main_input_name]})
        if self._tokenizer is None or self.model.main_input_name != "input_ids":
            raise UsageError("the data is text, but the model has no tokenizer or does not take text")
        rows = self._tokenizer(list(values))["input_ids"]
        fit.count(f"texts were truncated to {self.prompts.room} tokens", [len(row) > self.prompts.room for row in rows])
        return self.prompts.of_tokens(rows)


def _without_peft(model: Any) -> Any:
    """The layers of an adapter such as LoRA are inside the base model. Learnt prompts are not."""
    has_adapter = hasattr(model, "get_base_model") and not model.active_peft_config.is_prompt_learning
    return model.get_base_model() if has_adapter else model


def build(given: Any, weights: str, options: CaseOptions) -> Built:
    model = _without_peft(given)
    if not (isinstance(model, transformers.PreTrainedModel) and model.can_generate()):
        raise UsageError(
            f"--generate needs a generative model of transformers, which {type(model).__name__} is not. "
            "For a recurrent model of your own, use Target(feedback=...)"
        )
    generation = HfGeneration(given.eval(), options)
    target = Target(cache_graphs.Uncached(model), probes=False)
    return Built(
        target, weights, generation=generation, preprocess=generation.preprocess, own_examples=generation.prompts.many
    )
