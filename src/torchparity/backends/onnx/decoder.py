"""Generating with existing ONNX files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchparity.backends.onnx.layout import BRANCH, KEEP, Layout, kind_of, outline, present_of
from torchparity.backends.onnx.runtime import Session, dtype_of
from torchparity.common.errors import UsageError
from torchparity.models.decoding import DECODER_IDS, Decoder, Generation, Prompt, positions_of, without_padding

_STATES = ("conv_states", "recurrent_states")


class FileDecoder(Decoder):
    """Prompts come padded on the left. A file whose attention only counts the mask gets them as it can take them."""

    def __init__(
        self, layout: Layout, sessions: Mapping[Path, Session], generation: Generation, logits_dtype: torch.dtype | None
    ) -> None:
        """With ``logits_dtype``, the files' logits are cast to it."""
        self._layout, self._sessions, self._logits_dtype = layout, sessions, logits_dtype
        self._first, self._later = outline(layout.first), outline(layout.later)
        self._cache_shapes = generation.cache_shapes()
        self._states = [name for name in self._later.cache if kind_of(name) in _STATES]
        if (layout.encoder is not None) != generation.model.config.is_encoder_decoder:
            raise UsageError(f"of {layout.later} and the model, only one has an encoder")
        shape = self._first.inputs.get("input_ids") or [None, None]
        self.takes_one_row, self.takes_one_token = shape[0] == 1, shape[-1] == 1
        # A merged file declares any length for the sake of its first step. Its other branch is made for one token.
        later = self._later.inputs
        self.takes_later_turns = BRANCH not in later and (later.get("input_ids") or [None])[-1] is None
        self._feeding = {name: present_of(name) for name in self._later.cache}
        self.counting = "" if layout.encoder else self._later.attention.counting
        self._against_padding = self._why_no_padding(generation.model.device) if self.counting else ""

    def _why_no_padding(self, device: torch.device) -> str:
        """Why padding on the right does not work either, if it does not."""
        if self._states:
            return f"that would enter the state {self._states[0]}"
        if self._later.attention.windows:
            return "the cache of a sliding window takes no padded prompt"
        if self.takes_one_row or self.takes_one_token:
            return f"it takes one {'row' if self.takes_one_row else 'token'} at a time"
        ids = torch.ones(1, 2, dtype=torch.long, device=device)
        logits, _ = self._step(ids, ids, positions_of(ids), self._empty_cache(1), is_first=True, keep=2)
        return "" if logits.shape[1] == 2 else "it returns only the last position's logits"

    @property
    def notes(self) -> list[str]:
        """What the file cannot take, and how it was run for that reason."""
        notes = []
        if self.counting:
            limit = f"the file cannot take left padding, because its {self.counting} only counts attention_mask"
            if self._against_padding:
                notes.append(
                    f"{limit}, or right padding, because {self._against_padding}. So uneven prompts were run singly"
                )
            else:
                notes.append(f"{limit}, so uneven prompts were padded on the right")
        if windows := sorted(set(self._later.attention.windows.values())):
            lengths = " and ".join(map(str, windows))
            notes.append(
                f"the file needs the cache of its sliding windows allocated beforehand, and got {lengths} positions"
            )
        return notes

    def run(self, prompt: Prompt, count: int, tokens: Tensor | None = None, pad: int | None = None) -> Tensor:
        if not self._against_padding or prompt["attention_mask"].all():
            return super().run(prompt, count, tokens, pad)
        rows = []
        for row in range(len(prompt["input_ids"])):
            alone, own = without_padding(prompt, row), None if tokens is None else tokens[row : row + 1]
            if row == 0 and not self.takes_one_row:  # It follows another row, so that a batch is checked too.
                alone = {name: torch.cat([value.flip(-1), value]) for name, value in alone.items()}
                own = None if own is None else own.repeat(2, 1)
            rows.append(super().run(alone, count, own, pad)[-1:])
        return torch.cat(rows)

    def _run(self, path: Path, known: dict[str, Tensor]) -> dict[str, Tensor]:
        session = self._sessions[path]
        for value in (value for value in session.inputs if value.name not in known):
            raise UsageError(f"{path} takes {value.name}, which this model does not give it")
        feeds = {value.name: known[value.name].to(dtype_of(value)) for value in session.inputs}
        return dict(zip(session.output_names, session.run(feeds), strict=True))

    def _empty_cache(self, rows: int) -> dict[str, Tensor]:
        return {name: torch.zeros(self._empty_shape(name, rows)) for name in self._first.cache}

    def _empty_shape(self, name: str, rows: int) -> list[int]:
        """The file's own sizes where it fixes them, and else the model's."""
        number, kind = re.search(r"\d+", name), kind_of(name)
        alike = [shape for (_, each), shape in self._cache_shapes.items() if each == kind]
        if not alike:
            raise UsageError(f"{self._layout.first} takes {name}, but the model's cache has no {kind}")
        usual = self._cache_shapes.get((int(number[0]) if number else 0, kind), alike[-1])
        shape = self._first.inputs[name] or [None] * len(usual)
        if kind in _STATES:
            # The first open dimension is the batch. The others are counted from the end.
            batch = shape.index(None) if None in shape else None
            sizes = [*[1] * len(shape), *usual][-len(shape) :]
            return [rows if dim == batch else own or sizes[dim] for dim, own in enumerate(shape)]
        heads = [size or usual[1] for size in shape[1:-2]]
        # Attention that counts writes into a cache of any length. Otherwise the length is that of what it holds.
        length = (shape[-2] if self.counting else 0) or self._first.attention.windows.get(name, 0)
        return [rows, *heads, length, shape[-1] or usual[-1]]

    def advance(self, prompt: Prompt, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        layout, is_first = self._layout, cache is None
        if is_first:
            cache = self._empty_cache(len(ids))
        if is_first and layout.encoder:
            cache["encoder_hidden_states"] = encoded = next(iter(self._run(layout.encoder, dict(prompt)).values()))
            cache["encoder_attention_mask"] = prompt.get("attention_mask", ids.new_ones(encoded.shape[:2]))
        positions = positions_of(mask)[:, mask.shape[1] - ids.shape[1] :]
        if not self.counting or mask.all():
            logits, after = self._step(ids, mask, positions, cache, is_first=is_first)
            return logits, after | self._states_kept(cache, after, mask)
        # The padding goes to the right. The file writes each row's later tokens over it.
        mask, order = mask.sort(dim=1, descending=True, stable=True)
        if is_first:
            ids, positions = ids.gather(1, order), positions.gather(1, order)
        logits, cache = self._step(ids, mask, positions, cache, is_first=is_first, keep=ids.shape[1])
        if is_first:
            logits = logits[torch.arange(len(ids)), mask.sum(1).cpu() - 1][:, None]
        return logits, cache

    def _states_kept(self, before: dict[str, Tensor], after: dict[str, Tensor], mask: Tensor) -> dict[str, Tensor]:
        """Where a prompt is fed one token at a time, padding leaves a row's states as they are, as it does in eager."""
        if not self._states or mask[:, -1].all():
            return {}
        kept = {}
        for name in self._states:
            old, new = before[name].to(after[name]), after[name]
            is_real = mask[:, -1].bool().view(-1, *[1] * (new.dim() - 1)).to(new.device)
            kept[name] = new.where(is_real, old)
        return kept

    def _step(
        self, ids: Tensor, mask: Tensor, positions: Tensor, cache: dict[str, Tensor], *, is_first: bool, keep: int = 1
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """``keep`` is the number of last positions whose logits are needed. A file may return more."""
        known = cache | dict.fromkeys(KEEP, torch.tensor(keep))
        known |= {
            "input_ids": ids,
            DECODER_IDS: ids,
            "attention_mask": mask,
            "decoder_attention_mask": mask,
            "position_ids": positions,
            "cache_position": torch.arange(mask.shape[1] - ids.shape[1], mask.shape[1]),
            BRANCH: torch.tensor([not is_first]),
        }
        outputs = self._run(self._layout.first if is_first else self._layout.later, known)
        # After the first step, a merged decoder returns placeholders for the keys and values of cross-attention.
        fed = {name: output for name, output in self._feeding.items() if is_first or ".encoder." not in name}
        present = {name: outputs[output] for name, output in fed.items() if output in outputs}
        logits = outputs["logits"] if outputs["logits"].dim() == 3 else outputs["logits"][:, None]
        return logits[:, -keep:].to(self._logits_dtype or logits.dtype), cache | present
