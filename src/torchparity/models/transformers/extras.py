"""The outputs that exporters customarily drop from a model of transformers."""

import re
from collections.abc import Iterable
from typing import Any

_EXTRAS = re.compile(
    r"out\.(pooler_output|extract_features|past_key_values|cache_params|\w*(hidden_states|attentions))\b"
)
_BESIDE_LOGITS = re.compile(r"out\.(encoder_)?last_hidden_state\b")


def among(paths: Iterable[str], output: Any) -> list[str]:
    """``output`` is what the model returned."""
    if not type(output).__module__.startswith("transformers."):
        return []
    has_logits = any("logits" in key for key in output)
    return [path for path in paths if _EXTRAS.match(path) or (has_logits and _BESIDE_LOGITS.match(path))]
