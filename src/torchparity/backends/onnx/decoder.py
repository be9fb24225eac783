"""Generating with existing ONNX files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchparity.backends.onnx.layout import BRANCH, PAST, PRESENT, Layout, outline
from torchparity.backends.onnx.runtime import Session, dtype_of
from torchparity.common.errors import UsageError
from torchparity.models.decoding import DECODER_IDS, Decoder, Generation, Prompt, positions_of


class FileDecoder(Decoder):
    def __init__(
        self, layout: Layout, sessions: Mapping[Path, Session], generation: Generation, logits_dtype: torch.dtype | None
    ) -> None:
        """With ``logits_dtype``, the files' logits are cast to it."""
        self._layout, self._sessions, self._logits_dtype = layout, sessions, logits_dtype
        self._key_shapes = generation.key_shapes()
        if (layout.encoder is not None) != generation.model.config.is_encoder_decoder:
            raise UsageError(f"of {layout.later} and the model, only one has an encoder")
        shape = outline(layout.first).inputs.get("input_ids") or [None, None]
        self.takes_one_row, self.takes_one_token = shape[0] == 1, shape[-1] == 1
        # A merged file declares any length for the sake of its first step. Its other branch is made for one token.
        later = outline(layout.later).inputs
        self.takes_later_turns = BRANCH not in later and (later.get("input_ids") or [None])[-1] is None

    def _run(self, path: Path, known: dict[str, Tensor]) -> dict[str, Tensor]:
        session = self._sessions[path]
        for value in (value for value in session.inputs if value.name not in known):
            raise UsageError(f"{path} takes {value.name}, which this model does not give it")
        feeds = {value.name: known[value.name].to(dtype_of(value)) for value in session.inputs}
        return dict(zip(session.output_names, session.run(feeds), strict=True))

    def _empty(self, name: str, rows: int) -> Tensor:
        """The file's own sizes where it fixes them, and else the model's."""
        layer = int(found[0]) if (found := re.search(r"\d+", name)) else 0
        usual = self._key_shapes[min(2 * layer + name.endswith("value"), len(self._key_shapes) - 1)]
        shape = outline(self._layout.first).inputs[name] or [None] * len(usual)
        heads = [size or usual[1] for size in shape[1:-2]]
        return torch.zeros(rows, *heads, 0, shape[-1] or usual[-1])

    def advance(self, prompt: Prompt, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        layout, is_first = self._layout, cache is None
        if is_first:
            cache = {name: self._empty(name, len(ids)) for name in outline(layout.first).cache}
        if is_first and layout.encoder:
            cache["encoder_hidden_states"] = encoded = next(iter(self._run(layout.encoder, dict(prompt)).values()))
            cache["encoder_attention_mask"] = prompt.get("attention_mask", ids.new_ones(encoded.shape[:2]))
        start = mask.shape[1] - ids.shape[1]
        known = cache | {
            "input_ids": ids,
            DECODER_IDS: ids,
            "attention_mask": mask,
            "decoder_attention_mask": mask,
            "position_ids": positions_of(mask)[:, start:],
            "cache_position": torch.arange(start, mask.shape[1]),
            BRANCH: torch.tensor([not is_first]),
            "num_logits_to_keep": torch.tensor(1),
        }
        outputs = self._run(layout.first if is_first else layout.later, known)
        # After the first step, a merged decoder returns placeholders for the keys and values of cross-attention.
        fed = (name for name in outputs if name.startswith(PRESENT) and (is_first or ".encoder." not in name))
        logits = outputs["logits"] if outputs["logits"].dim() == 3 else outputs["logits"][:, None]
        present = {name.replace(PRESENT, PAST, 1): outputs[name] for name in fed}
        return logits[:, -1:].to(self._logits_dtype or logits.dtype), cache | present
