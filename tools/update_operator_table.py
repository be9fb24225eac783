"""Rewrite the operator table from the OpInfo database of the installed torch.

The choices made in the file (``pull_request``, ``special_values``) and the recorded ``seconds`` are kept.
Whether an entry can be compared, and in which dtypes, is found by running its samples in eager.
"""

import json
import warnings
from typing import Any

import torch

from torchparity.calls.observe import observe
from torchparity.calls.quantity import Kind
from torchparity.models import loaded, tree
from torchparity.models.case_options import CaseOptions
from torchparity.models.inputs import Calls
from torchparity.models.suites import operator_samples, operator_table
from torchparity.models.suites.operator_table import DTYPES, Operator

HEADER = """\
# The entries of torch's OpInfo database. tools/update_operator_table.py rewrites this file,
# keeping `pull_request` and `special_values`, which are edited here. See `operator_table.Operator`.
"""
EXCLUDED = {
    "as_strided.partial_views": "reads storage outside its input, which no export can see",
    "resize_": "the new elements are uninitialised",
    "resize_as_": "the new elements are uninitialised",
}


def _outputs(info: Any, samples: list[operator_samples.Sample]) -> list[Any]:
    calls = [sample.inputs.clone() for sample in samples]
    return list(tree.leaves([info.op(*call.args, **call.kwargs) for call in calls], "out").values())


def _has_values(output: Any) -> bool:
    return not isinstance(output, torch.Tensor) or output.numel() > 0


def survey(name: str, info: Any) -> dict[str, Any]:
    supported = [dtype for dtype in DTYPES if getattr(torch, dtype) in info.supported_dtypes("cpu")]
    if not supported:
        return {"excluded": "takes none of float32, int64 and bool on the CPU"}
    if name in EXCLUDED:
        return {"excluded": EXCLUDED[name]}
    if info.has_nondeterministic_output:
        return {"excluded": "its output is uninitialised"}
    samples = {dtype: operator_samples.samples(name, getattr(torch, dtype), "cpu") for dtype in supported}
    dtypes = [dtype for dtype in supported if samples[dtype]]
    if not dtypes:
        return {"excluded": "each sample is random, sparse, or does not run in eager on the CPU"}
    dtypes = [dtype for dtype in dtypes if any(map(_has_values, _outputs(info, samples[dtype])))]
    if not dtypes:
        return {"excluded": "each sample is random or gives an empty tensor"}
    if any(getattr(output, "layout", torch.strided) != torch.strided for output in _outputs(info, samples[dtypes[0]])):
        return {"excluded": "returns a sparse tensor"}
    halved = "float32" in dtypes and torch.bfloat16 in info.supported_dtypes("cpu")
    dtypes += ["bfloat16"] if halved and _has_reference(name, "bfloat16", training=False) else []
    floats = [dtype for dtype in ("float32", "bfloat16") if dtype in dtypes and info.supports_autograd]
    floats = [dtype for dtype in floats if getattr(torch, dtype) in info.supported_backward_dtypes("cpu")]
    return {"dtypes": dtypes, "gradients": [dtype for dtype in floats if _has_reference(name, dtype, training=True)]}


def _has_reference(name: str, dtype: str, *, training: bool) -> bool:
    """Whether eager gets through all the samples, once they are cast and packed as for a case."""
    options = CaseOptions(dtype=dtype, training=training)
    try:
        chosen = operator_samples.samples(name, getattr(torch, dtype), "cpu", training=training)
        model = loaded.prepare(
            operator_samples.OperatorSamples(name, chosen, options).pack(range(len(chosen))), options
        )
        seen = observe(model.module, model, Calls.single(model.example), model.grad_inputs)
    except Exception:
        return False
    return any(quantity.kind == (Kind.GRADIENT if training else Kind.OUTPUT) for quantity in seen.values)


def write(table: dict[str, Operator]) -> None:
    lines = []
    for name, row in sorted(table.items()):
        fields = ", ".join(
            f"{key} = {json.dumps(value)}" for key, value in row.model_dump(exclude_defaults=True).items()
        )
        lines.append(f"{name if name.isidentifier() else json.dumps(name)} = {{ {fields} }}\n")
    operator_table.TABLE.write_text(HEADER + "".join(lines), encoding="utf-8")


def main() -> None:
    warnings.simplefilter("ignore")
    old = operator_table.table()
    table = {}
    for name, info in operator_samples.database().items():
        found = survey(name, info)
        kept = (
            {}
            if "excluded" in found or name not in old
            else old[name].model_dump(exclude={"dtypes", "gradients", "excluded"})
        )
        table[name] = Operator(**kept | found)
    write(table)
    print(f"{len(table)} entries, of which {sum(bool(row.excluded) for row in table.values())} cannot be compared")


if __name__ == "__main__":
    main()
