"""The table of comparisons. Where several find a difference, the result reports that of the first."""

import pkgutil

from torchparity.comparisons.base import Comparison, Sides

COMPARISONS = {
    "half precision": "half_precision:HalfPrecision",
    "rounding loss": "rounding_loss:RoundingLoss",
    "elements": "elements:Elements",
    "memory": "memory:Memory",
    "reuse": "reuse:Reuse",
    "partners": "partners:Partners",
    "gradients": "gradients:Gradients",
    "padding": "padding:Padding",
    "distribution": "distribution:Distribution",
    "metrics": "metrics.comparison:Metrics",
    "batching": "batching:Batching",
    "tokens": "generation:Tokens",
}


def comparisons_for(sides: Sides) -> list[Comparison]:
    kinds = (pkgutil.resolve_name(f"torchparity.comparisons.{home}") for home in COMPARISONS.values())
    return [kind(sides) for kind in kinds if kind.applies(sides.reference.loaded)]
