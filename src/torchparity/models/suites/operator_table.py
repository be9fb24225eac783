"""The operator suite's table: which entries of torch's OpInfo database are compared, and in what dtypes."""

import functools
import tomllib

from pydantic import BaseModel, ConfigDict

from torchparity.models.suites.catalogue import FOLDER

TABLE = FOLDER / "operators.toml"
DTYPES = ("float32", "int64", "bool")
COMPILER_DTYPES = ("float32", "bfloat16", "int64")


class Operator(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    dtypes: list[str] = []
    gradients: list[str] = []  # the dtypes in which it has them
    pull_request: bool = False
    special_values: bool = False  # also run with NaN and infinities in its first argument
    seconds: float = 1.0  # recorded, for one dtype on both exporters
    excluded: str = ""  # why it cannot be compared


@functools.cache
def table() -> dict[str, Operator]:
    return {name: Operator(**row) for name, row in tomllib.loads(TABLE.read_text(encoding="utf-8")).items()}
