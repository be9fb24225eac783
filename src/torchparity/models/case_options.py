"""The settings of one case, as the code that builds and checks its model needs them."""

from dataclasses import dataclass, fields
from typing import Any

from torchparity.common.flags import NEW_TOKENS, Variant
from torchparity.results.record import Case


def default_batch_size(training: bool, shapes: str) -> int:
    """The least that works: batch norm cannot train on one sample, and tracers take 1 for a constant."""
    return 2 if training or shapes != "static" else 1


@dataclass(frozen=True, kw_only=True)
class CaseOptions(Variant):
    dtype: str = "float32"
    device: str | None = None  # None leaves the model where it is.
    training: bool = False
    shapes: str = "static"
    batch_size: int = 1  # for a library's model
    strict: bool = False
    search: str = "normal"
    saved_input: str | None = None  # the file of an input to check in place of the search
    data: Any = None  # a path, `file.py:function`, or from `assert_parity` any iterable of inputs
    columns: tuple[str, ...] = ()
    label_column: str | None = None
    encoding: str | None = None
    data_batch_size: int | None = None
    require: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()  # those that the metrics are of
    for_fusion: bool = False  # The back end fuses, so a single operator is given a neighbour.
    built_in: str | None = None  # a half-precision dtype for a large model that is never needed in float32
    wanted_inputs: frozenset[str] = frozenset()  # what an existing file takes; optional inputs are made only for it
    wanted_outputs: frozenset[str] = frozenset()  # what it gives, which may include a model's own pooling

    @property
    def new_tokens(self) -> int:
        return self.max_new_tokens or NEW_TOKENS

    @classmethod
    def of(cls, case: Case, device: str | None = None) -> "CaseOptions":
        variant: dict[str, Any] = {f.name: case.variant[f.name] for f in fields(Variant) if f.name in case.variant}
        training = case.mode == "training"
        batch_size = case.batch_size or default_batch_size(training, case.shapes)
        return cls(
            dtype=case.dtype, device=device, training=training, shapes=case.shapes, batch_size=batch_size, **variant
        )
