"""The configurations of mixed precision, and the dtypes that each one promises."""

import math
from dataclasses import dataclass

from torchparity.common.errors import UsageError
from torchparity.results.record import Case

OPT_LEVELS = ("O0", "O1", "O2", "O3")
DEFAULT, DYNAMIC = "default", "dynamic"
LOSS_SCALES = (DEFAULT, "1.0", "128.0", DYNAMIC)
KEEP_BATCHNORM = (DEFAULT, "True", "False")
HALVES = ("float16", "bfloat16")
SGD, FUSED_ADAM = OPTIMIZERS = ("sgd", "fused-adam")
_LARGEST_SCALE = 2.0**64


def parse_loss_scale(text: str) -> str:
    """The one spelling of a loss scale.

    Example:
        >>> parse_loss_scale("128"), parse_loss_scale("Dynamic")
        ('128.0', 'dynamic')
    """
    word = text.strip().lower()
    if word in (DEFAULT, DYNAMIC):
        return word
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    if not 1 / _LARGEST_SCALE <= value <= _LARGEST_SCALE:
        raise UsageError(f"--loss-scale takes default, dynamic or a number from 2^-64 to 2^64, not {text!r}")
    return repr(value)


@dataclass(frozen=True)
class Config:
    """As typed: ``default`` and the value that it stands for are two configurations."""

    opt_level: str
    loss_scale: str = DEFAULT
    keep_batchnorm_fp32: str = DEFAULT
    half: str = "float16"

    @classmethod
    def of(cls, case: Case) -> "Config":
        level, scale, keep = (str(case.variant[key]) for key in ("opt_level", "loss_scale", "keep_batchnorm_fp32"))
        return cls(level, scale, keep, case.dtype)

    @property
    def skip_reason(self) -> str | None:
        if self.opt_level == "O1" and self.keep_batchnorm_fp32 != DEFAULT:
            return "O1 casts operations and leaves all weights in float32, so --keep-batchnorm-fp32 does not apply"
        return None

    @property
    def static_scale(self) -> float | None:
        """None for a dynamic scale."""
        if self.loss_scale == DEFAULT:
            return None if self.opt_level in ("O1", "O2") else 1.0
        return None if self.loss_scale == DYNAMIC else float(self.loss_scale)

    @property
    def dtypes(self) -> dict[str, str]:
        """Of the weights, batch norm, the layers' outputs, and the tensors that the optimizer updates."""
        weights = self.half if self.opt_level in ("O2", "O3") else "float32"
        keep = self.opt_level == "O2" if self.keep_batchnorm_fp32 == DEFAULT else self.keep_batchnorm_fp32 == "True"
        return {
            "weights": weights,
            "batchnorm": "float32" if keep else weights,
            "activations": "float32" if self.opt_level == "O0" else self.half,
            "updates": self.half if self.opt_level == "O3" else "float32",
        }
