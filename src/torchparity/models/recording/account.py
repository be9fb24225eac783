"""What was recorded and what was left out, in words."""

from collections.abc import AsyncIterator, Awaitable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchparity.models.recording.call import Call
from torchparity.models.recording.sample import Sample

_MOST_LISTED, _MOST_DIFFERENCES, _LONGEST = 4, 3, 60
_AUTOCASTS = {torch.float16: "amp_fp16", torch.bfloat16: "amp_bf16"}


@dataclass
class Tally:
    raised: int = 0
    rejected: int = 0  # by the user's `keep`
    autocast: torch.dtype | None = None


def _calls(count: int) -> str:
    return f"{count:,} call{'' if count == 1 else 's'}"


def why_none(module: torch.nn.Module, tally: Tally, returned: Any) -> str:
    name = type(module).__name__
    if tally.rejected:
        return f"keep rejected each call of {name}; run() made {_calls(tally.rejected)}"
    if tally.raised:
        return f"each call of {name} raised an error, which run() caught; it made {_calls(tally.raised)}"
    if isinstance(returned, Iterator | AsyncIterator | Awaitable):
        return (
            f"run() never called {name}. It returned a {type(returned).__name__}, which has not run yet; "
            "finish that inside run(), as with list(...)"
        )
    return (
        f"run() never called {name} or its forward(). If the program calls another method, such as encode(), give the "
        "layer that this method calls. If it copies the module or keeps its forward(), make it do so from this object "
        "inside run()"
    )


def notes(
    used: Sample, calls: Sequence[Call], unused: Sequence[Sample], tally: Tally, *, is_example: bool
) -> list[str]:
    """The first of the calls is the example, or else what the example was made from."""
    total = used.count + sum(sample.count for sample in unused) + tally.raised + tally.rejected
    summary = f"recorded {_calls(total)}"
    if used.count < total:
        summary += f", and used {used.count:,}"
    number = calls[0].number
    summary += f": call {number} is the example" if is_example else f": the example is made from call {number}"
    if not is_example:
        summary += f", and more_inputs holds {_calls(len(calls))}"
    elif len(calls) > 1:
        summary += f", and more_inputs holds {len(calls) - 1} of the others"
    lines = [summary]
    if tally.rejected:
        lines.append(f"keep rejected {_calls(tally.rejected)}")
    if tally.raised:
        lines.append(f"left out {_calls(tally.raised)} in which the module raised an error")
    seen = {path: sorted({call.numbers[path] for call in calls}) for path in calls[0].numbers}
    varied = [f"{path} from {values[0]:g} to {values[-1]:g}" for path, values in seen.items() if values[0] < values[-1]]
    if varied:
        lines.append(f"these Python numbers varied, and an export keeps the example's value: {_listed(varied)}")
    if tally.autocast in _AUTOCASTS:
        lines.append(f"the program ran under autocast; to check that, use the dtype {_AUTOCASTS[tally.autocast]}")
    return lines


def left_out(used: Sample, unused: Sequence[Sample]) -> list[str]:
    """A line for each other structure, the most frequent first."""
    ordered = sorted(unused, key=lambda sample: -sample.count)
    lines = []
    for sample in ordered[:_MOST_LISTED]:
        which = f"call {sample.first_number}"
        which += f" and {sample.count - 1:,} like it were" if sample.count > 1 else " was"
        differences = _listed(_differences(sample.structure, used.structure))
        lines.append(f"{which} not checked, since {differences}. Choose such calls with from_calls(keep=...)")
    if rest := ordered[_MOST_LISTED:]:
        count = sum(sample.count for sample in rest)
        lines.append(f"not checked either: {_calls(count)} of {len(rest):,} further structure(s)")
    return lines


def _differences(other: dict[str, str], example: dict[str, str]) -> list[str]:
    """Of a container that only one side has, the contents are not listed."""
    found: dict[str, str] = {}
    for path in example | other:
        is_inside = any(path.startswith((f"{outer}.", f"{outer}[")) for outer in found)
        if other.get(path) != example.get(path) and not is_inside:
            there, here = (side.get(path, "absent")[:_LONGEST] for side in (other, example))
            found[path] = f"{path} is {there} (in the example: {here})"
    return list(found.values())


def _listed(items: Sequence[str]) -> str:
    more = len(items) - _MOST_DIFFERENCES
    return ", ".join(items[:_MOST_DIFFERENCES]) + (f", and {more} more" if more > 0 else "")
