"""Training a candidate: which of its parameters and buffers stand for which of the model's.

A check takes the gradients of the model's parameters, and steps those. So a candidate's parameters follow their
partners' values, and pass their gradients on to them.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchparity.backends.candidate.building import Implementation, own_name
from torchparity.calls.observe import Observation
from torchparity.calls.operators import is_plain
from torchparity.calls.quantity import OUTPUT, Kind
from torchparity.common import private_api
from torchparity.comparisons.reference.reference import Reference
from torchparity.models import tree

View = Callable[[Tensor], Tensor]


def _whole(tensor: Tensor) -> Tensor:
    return tensor


@dataclass
class Link:
    """Parts of two tensors that hold the same numbers, in the same order."""

    own: str  # the candidate's
    name: str  # the model's
    of_own: View = _whole
    of_model: View = _whole
    offset: Tensor | None = None  # where only the names agree: by how much the candidate's values differ


class Partners:
    def __init__(self, made: Implementation, reference: Reference) -> None:
        self._made, self._model = made, reference.loaded.module
        eager, got = reference.trials[0].eager, made.observe(reference)
        self._own = dict(made.layers.named_parameters()) | dict(made.layers.named_buffers())
        self._theirs = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
        self._own_marks, self._marks = _marks(got), _marks(eager)
        self._buffers = {name.path for name in eager.effects if name.kind == Kind.BUFFER}
        self._links: list[Link] = []
        self._copied: list[Link] = []  # those whose values are copied before each call
        self._pair()

    def _pair(self) -> None:
        """By name where the values agree too, then by value, and last by name alone."""
        held = set(self._made.own.parameters()) | set(self._made.own.buffers())
        own = {n: t for n, t in self._own.items() if is_plain(t) and (t in held or n in self._own_marks)}
        theirs = {name: tensor for name, tensor in self._theirs.items() if is_plain(tensor)}
        identical = {tensor: name for name, tensor in theirs.items()}
        named = {n: identical.get(t) or self._made.origins.get(t) or own_name(n) for n, t in own.items()}
        named = {n: name for n, name in named.items() if name in theirs and theirs[name].shape == own[n].shape}
        self._links += [Link(n, name) for n, name in named.items() if _equal(own[n], theirs[name])]

        # A layer that a fused one has replaced may still be there, and gets no gradient.
        served = {link.name for link in self._links if link.own in self._own_marks or link.name not in self._marks}
        wanted = [name for name in self._marks if name in theirs and name not in served]
        self._pair_by_value(self._free(own), wanted)

        linked = {link.name for link in self._links}
        for n in self._free(own):
            name = named.get(n)
            if name and name not in linked and not _equal(_sorted(own[n]), _sorted(theirs[name])):
                offset = (own[n] - theirs[name]).detach() if own[n].is_floating_point() else None
                self._links.append(Link(n, name, offset=offset))

    def _free(self, own: Mapping[str, Tensor]) -> list[str]:
        linked = {link.own for link in self._links}
        return [name for name in own if name not in linked]

    def _pair_by_value(self, own: list[str], theirs: list[str]) -> None:
        """Among equal values, such as the ones of two norms, the partner is the one that training treats alike."""
        options = [
            Link(n, name, *views)
            for n in own
            for name in theirs
            for views in _common_parts(self._own[n].detach(), self._theirs[name].detach())
            if name not in self._buffers or not isinstance(self._own[n], torch.nn.Parameter)
        ]
        taken_own = functools.cache(lambda name: _nothing_of(self._own[name]))
        taken = functools.cache(lambda name: _nothing_of(self._theirs[name]))
        chosen = []
        for link in sorted(options, key=self._unlikeness):
            parts = link.of_own(taken_own(link.own)), link.of_model(taken(link.name))
            is_constant = bool((self._theirs[link.name] == self._theirs[link.name].flatten()[0]).all())
            is_chance = is_constant and link.own not in self._own_marks
            if not (is_chance or any(part.any() for part in parts)):
                chosen.append(link)
                for part in parts:
                    part.fill_(True)
        self._links += [link for link in chosen if taken(link.name).all()]

    def _unlikeness(self, link: Link) -> float:
        if link.own not in self._own_marks:
            return math.inf
        ours, theirs = link.of_own(self._own_marks[link.own]), link.of_model(self._marks[link.name])
        return float((ours.flatten().double() - theirs.flatten().double()).norm().nan_to_num(1e300))

    @property
    def unpaired(self) -> list[str]:
        """The model's trained parameters, and the buffers that it updates, that have no partner."""
        linked = {link.name for link in self._links}
        wanted = (name for name, tensor in self._theirs.items() if tensor.requires_grad or name in self._buffers)
        return [name for name in wanted if name not in linked]

    @property
    def extra(self) -> list[str]:
        """The candidate's trained parameters that have no partner, or have a trained part without one."""
        found = []
        for n in (n for n in self._own_marks if n in self._own and self._own[n].requires_grad):
            links = [link for link in self._links if link.own == n]
            if not any(link.of_own is _whole for link in links):
                left = self._own_marks[n] != 0
                for link in links:
                    link.of_own(left).fill_(False)
                found += [own_name(n)] if not links or left.any() else []
        return found

    @property
    def unfrozen(self) -> list[str]:
        """The model's frozen parameters and its buffers whose partners get a gradient, and no trained one does."""
        trained = {link.own for link in self._links if self._theirs[link.name].requires_grad and link.of_own is _whole}
        frozen = (link for link in self._links if not self._theirs[link.name].requires_grad and link.own not in trained)
        moving = (link for link in frozen if self._own[link.own].requires_grad and link.own in self._own_marks)
        return list(dict.fromkeys(link.name for link in moving if link.of_own(self._own_marks[link.own]).any()))

    def _between_parameters(self) -> list[Link]:
        trained = (link for link in self._links if self._theirs[link.name].requires_grad)
        return [link for link in trained if self._own[link.own] is not self._theirs[link.name]]

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Afterwards the candidate's parameters are as they were."""
        links = self._between_parameters()
        with ExitStack() as undo:
            for tensor in self._own.values():
                if tensor.requires_grad and tensor.is_leaf:
                    undo.callback(setattr, tensor, "grad", tensor.grad)
                    tensor.grad = None
            for name in dict.fromkeys(link.own for link in links):
                tensor, its = self._own[name], [link for link in links if link.own == name]
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = self._theirs[its[0].name].data if self._can_share(its[0]) else tensor.data.clone()
                if tensor.requires_grad and tensor.is_leaf:
                    hook = tensor.register_post_accumulate_grad_hook(functools.partial(self._pass_on, its))
                    undo.callback(hook.remove)
            self._copied = [link for link in links if not self._can_share(link)]
            yield

    def _can_share(self, link: Link) -> bool:
        """Then a step costs the candidate no copy, which would count when it is timed."""
        own, theirs = self._own[link.own], self._theirs[link.name]
        is_whole = link.of_own is link.of_model is _whole and link.offset is None
        return is_whole and (own.shape, own.stride(), own.dtype) == (theirs.shape, theirs.stride(), theirs.dtype)

    def _pass_on(self, links: list[Link], own: Tensor) -> None:
        gradient, own.grad = own.grad, None
        for link in links if gradient is not None else ():
            assert gradient is not None
            theirs = self._theirs[link.name]
            if theirs.grad is None and self._can_share(link):
                theirs.grad = gradient
                continue
            theirs.grad = torch.zeros_like(theirs) if theirs.grad is None else theirs.grad.to_dense()
            part = link.of_model(theirs.grad)
            part += link.of_own(gradient.to_dense()).reshape(part.shape)

    @torch.no_grad()
    def before_call(self) -> None:
        for link in self._copied:
            part = link.of_own(self._own[link.own].data)
            values = link.of_model(self._theirs[link.name]).reshape(part.shape)
            part.copy_(values if link.offset is None else values + link.offset)

    def after_call(self, output: Any) -> None:
        """The backward pass may update buffers again, as it does where it repeats a checkpointed layer."""
        if not self._buffers:
            return
        self._copy_buffers()
        engine = private_api.get("torch.autograd:Variable._execution_engine")
        for leaf in tree.leaves(output, OUTPUT).values():
            if isinstance(leaf, Tensor) and leaf.grad_fn:
                leaf.register_hook(lambda _: engine.queue_callback(self._copy_buffers))

    @torch.no_grad()
    def _copy_buffers(self) -> None:
        """The model's buffers get the values of their partners, which are then compared with eager's."""
        for link in self._links:
            if link.name in self._buffers and not isinstance(self._own[link.own], torch.nn.Parameter):
                own, theirs = self._made.layers.get_buffer(link.own), self._model.get_buffer(link.name)
                if own is not theirs and own.shape == self._own[link.own].shape:
                    part = link.of_model(theirs.data)
                    part.copy_(link.of_own(own).reshape(part.shape))


def _marks(seen: Observation) -> dict[str, Tensor]:
    """What training on the example did: the gradient of each parameter that got one, and each changed buffer."""
    gradients = {name.path: seen.values[name] for name in seen.with_gradient if name.kind == Kind.GRADIENT}
    buffers = {name.path: value for name, value in seen.effects.items() if name.kind == Kind.BUFFER}
    return dict(sorted((gradients | buffers).items()))


def _nothing_of(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=torch.bool)


def _sorted(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten().sort().values


def _equal(own: Tensor, theirs: Tensor) -> bool:
    return own.numel() == theirs.numel() and torch.equal(own, theirs.reshape(own.shape).to(own))


def _common_parts(own: Tensor, theirs: Tensor) -> Iterator[tuple[View, View]]:
    """One may be the other reshaped or transposed, or hold it as a block, as a fused projection holds each of three."""
    if not own.numel() or not theirs.numel() or own.is_floating_point() != theirs.is_floating_point():
        return
    turns: list[View] = [_whole, torch.t] if own.dim() == 2 else [_whole]
    for turn in turns:
        turned = turn(own)
        if _equal(turned, theirs):
            yield turn, _whole
        for block in _blocks(turned, theirs):
            if _equal(block(turned), theirs):
                yield (lambda tensor, block=block, turn=turn: block(turn(tensor))), _whole  # type: ignore[misc]
        for block in _blocks(theirs, turned):
            if _equal(turned, block(theirs)):
                yield turn, block


def _blocks(large: Tensor, small: Tensor) -> Iterator[View]:
    """The places where a tensor may have been stacked or concatenated with others."""
    if large.shape[1:] == small.shape and large.dim() and len(large) > 1:
        yield from (functools.partial(torch.select, dim=0, index=index) for index in range(len(large)))
    elif large.dim() == small.dim():
        dims = [dim for dim in range(large.dim()) if large.shape[dim] != small.shape[dim]]
        if len(dims) == 1:
            whole, length = large.shape[dims[0]], small.shape[dims[0]]
            for start in range(0, whole - length + 1, math.gcd(whole, length)):
                yield functools.partial(torch.narrow, dim=dims[0], start=start, length=length)
