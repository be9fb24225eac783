"""A model of transformers, by hub id or folder, with its own tokenizer or image processor."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from torchparity.common.errors import UsageError, describe
from torchparity.models.transformers.huggingface import loaded_weights
from torchparity.workflows.finetune.plan import local_path
from torchparity.workflows.finetune.tasks import IMAGES, LANGUAGE, TEXT, Setup

_CLASSES = {TEXT: "SEQUENCE_CLASSIFICATION", LANGUAGE: "CAUSAL_LM", IMAGES: "IMAGE_CLASSIFICATION"}


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Tensor) -> Any:
        return self.model(**inputs).logits


class Pretrained:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._location = setup, str(local_path(setup.model) or setup.model)
        transformers.logging.disable_progress_bar()
        self._config = config = self._fetch(transformers.AutoConfig, "a model folder or a reachable hub id")
        kinds = getattr(transformers, f"MODEL_FOR_{_CLASSES[setup.task]}_MAPPING")
        if type(config) not in kinds:
            raise UsageError(f"{setup.model} is a {config.model_type}, which transformers cannot use for {setup.task}")
        kind = kinds[type(config)]
        self._kind = kind[0] if isinstance(kind, tuple) else kind
        if setup.task == IMAGES:
            self._processor = self._fetch(transformers.AutoImageProcessor, "a model with an image processor")
            return
        # As a "causal" model, an encoder sees the very token that it is to predict.
        is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if setup.task == LANGUAGE and is_encoder and not getattr(config, "is_decoder", False):
            raise UsageError(f"{setup.model} is a masked language model; {LANGUAGE} needs a causal one, such as GPT-2")
        self._tokenizer = tokenizer = self._fetch(transformers.AutoTokenizer, "a model with a tokenizer")
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
            raise UsageError(f"{setup.model} has no tokenizer files; save the tokenizer beside the model")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        text_config = config.get_text_config()
        text_config.use_cache = False
        if getattr(text_config, "pad_token_id", None) is None:
            text_config.pad_token_id = tokenizer.pad_token_id
        longest = getattr(text_config, "max_position_embeddings", None)
        if isinstance(longest, int) and 0 < longest < setup.schedule.seq_len:
            raise UsageError(f"{setup.model} takes at most {longest} tokens; lower --seq-len")

    def _fetch(self, loader: Any, what: str) -> Any:
        try:
            return loader.from_pretrained(self._location, trust_remote_code=False)
        except Exception as error:
            error.__cause__ = None  # The outer message says what is wrong; the inner one is about HTTP.
            raise UsageError(f"{self._setup.model} is not {what}: {describe(error, 200)}") from None

    def encode(self, value: Any) -> dict[str, Tensor]:
        if self._setup.task == IMAGES:
            return {"pixel_values": self._processor(value, return_tensors="pt")["pixel_values"][0]}
        length = self._setup.schedule.seq_len
        encoded = self._tokenizer(*value, padding="max_length", truncation=True, max_length=length)
        return {name: torch.tensor(ids) for name, ids in encoded.items()}

    def tokens(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def build(self, classes: int) -> tuple[nn.Module, str]:
        if classes and classes != self._config.num_labels:
            self._config.num_labels = classes
        model, report = self._kind.from_pretrained(
            self._location,
            config=self._config,
            dtype=torch.float32,
            ignore_mismatched_sizes=bool(classes),
            output_loading_info=True,
        )
        return _Logits(model), loaded_weights(report, self._setup.model)
