"""Inputs for the other side of a threshold or decision: steered along the gradient, or set to a number in the code."""

import functools
from collections.abc import Callable, Iterator

import torch

from torchparity.calls.trial import Proposal
from torchparity.models.inputs import Inputs
from torchparity.probes.base import in_turns
from torchparity.probes.values import derived, edges
from torchparity.probes.watch import Place, Read, Watch

STEPS = 8
_MOST_GROWTH = 1e4  # times the example's largest value
_MOST_PLACES, _MOST_GOALS = 24, 8

Goal = Callable[[torch.Tensor], torch.Tensor]  # From the values at a place, what should all be above zero
Run = Callable[[Inputs, Watch], object]  # An eager call with gradients


def proposals(example: Inputs, watch: Watch, run: Run) -> Iterator[Proposal]:
    """The thresholds on the line of a decision come first."""
    floats = [n for n, t in example.tensors().items() if t.is_floating_point() and not edges.is_mask(n, t, watch)]
    deciding = {place[:2] for place in watch.decisions}
    places = sorted(watch.thresholds, key=lambda place: (place[:2] not in deciding, abs(place.occurrence)))

    def at(place: Place) -> Iterator[Proposal]:
        for words, goal in _goals(watch, place):
            again = f" (time {place.occurrence + 1})" if place.occurrence > 0 else ""
            steered = functools.partial(_steer, example, floats, run, place, goal)
            yield Proposal(f"steered so that at {place}{again} {words}", steered, calls=STEPS)

    return in_turns(*map(at, places[:_MOST_PLACES] if floats else []))


def at_numbers(example: Inputs, watch: Watch, read: Read) -> Iterator[Proposal]:
    """No gradient leads to an equality, such as that of a token with a special id."""

    def changes(name: str, tensor: torch.Tensor) -> Iterator[edges.Change]:
        for number in [*read.numbers, *(number + 1 for number in read.numbers)]:
            if name in watch.indices and not 0 <= number < watch.indices[name].limit:
                continue
            if tensor.is_floating_point() or (isinstance(number, int) and abs(number) <= torch.iinfo(tensor.dtype).max):
                yield f"with every value {number:.10g}", functools.partial(torch.full, tensor.shape, number)

    tensors = {n: t for n, t in edges.dense(example).items() if n in read.inputs and not edges.is_mask(n, t, watch)}
    numeric = ((name, t) for name, t in tensors.items() if t.dtype != torch.bool and not t.is_complex())
    return in_turns(*(edges.proposals_for(example, name, changes(name, tensor)) for name, tensor in numeric))


def _goals(watch: Watch, place: Place) -> Iterator[tuple[str, Goal]]:
    kind = watch.thresholds[place]
    if kind == "comparison":
        yield "every value is below the threshold", torch.neg
        yield "every value is above the threshold", torch.positive
    elif kind == "number":  # Python compares it out of sight, probably with a number in the same file.
        numbers = (n for code, found in watch.constants.items() if code.co_filename == place.file for n in found)
        for number in list(dict.fromkeys([*numbers, *(n for _, n in watch.settings)]))[:_MOST_GOALS]:
            yield f"the value is above {number:g}", functools.partial(torch.sub, other=number)
            yield f"the value is below {number:g}", functools.partial(torch.rsub, other=number)
    elif watch.decisions:  # A choice matters where Python then branches, as on which experts got a token.
        count, unused = watch.choices[place]
        for choice in list(dict.fromkeys([*unused, *range(count)]))[: max(_MOST_GOALS, len(unused))]:
            yield f"choice {choice} wins", functools.partial(_lead, choice=choice, rows=1 if choice in unused else None)


def _lead(scores: torch.Tensor, choice: int, rows: int | None) -> torch.Tensor:
    others = torch.cat([scores[:rows, :choice], scores[:rows, choice + 1 :]], 1)
    return scores[:rows, choice : choice + 1] - others


def _steer(example: Inputs, floats: list[str], run: Run, place: Place, goal: Goal) -> Inputs | None:
    """Each step goes as far as would reach the goal if the model were linear."""
    start = example.tensors()
    values = {name: start[name].detach().float() for name in floats}
    limit = _MOST_GROWTH * max(1, *(float(x.nan_to_num(0, 0, 0).abs().max()) for x in values.values() if x.numel()))
    moved, room = None, None
    for _ in range(STEPS):
        leaves = {name: value.clone().requires_grad_() for name, value in values.items()}
        watch = Watch(keep=place)
        try:
            run(example.clone().with_leaves({n: leaf.to(start[n].dtype).clone() for n, leaf in leaves.items()}), watch)
        except Exception:  # The branch that was aimed at may raise, and the values so far are what reached it.
            if watch.margin is None:
                break
        if watch.margin is None or not watch.margin.requires_grad:
            break
        with torch.enable_grad():
            margin = goal(watch.margin.float())
            if (margin > 0).all():
                break
            room = 0.02 * float(margin.detach().abs().mean()) + 1e-12 if room is None else room
            loss = (room - margin).clamp(min=0).square().sum()
            try:
                gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
            except RuntimeError:  # An operator on the way has no gradient.
                break
        if not 0 < (norm := sum(float(gradient.square().sum()) for gradient in gradients)) < float("inf"):
            break
        step = 2.4 * float(loss.detach()) / norm
        values = {
            name: value - step * gradient for (name, value), gradient in zip(values.items(), gradients, strict=True)
        }
        if not all(bool((value.nan_to_num(0, 0, 0).abs() <= limit).all()) for value in values.values()):
            break
        moved = example.with_leaves({name: derived.laid_out(value, start[name]) for name, value in values.items()})
    return moved
