"""Varying the programs that have reached something in the compiler which none had reached before."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torchparity.check.outcome import Outcome
from torchparity.workflows.fuzz.checker import positions_in
from torchparity.workflows.fuzz.knowledge import Knowledge
from torchparity.workflows.fuzz.programs import variation
from torchparity.workflows.fuzz.programs.program import Program

# What it is worth to have reached a new one. There are few patterns, and thousands of lowerings with their dtypes.
_WORTH = {"pattern": 12.0, "loop": 3.0, "lowering": 1.0}
_PROGRAMS_FOR_A_VARIATION, _MOST_WAITING = 4, 256


class Origin(NamedTuple):
    number: int  # of a program of the seed
    variation: int = 0

    def __str__(self) -> str:
        return f"{self.number}, variation {self.variation}" if self.variation else str(self.number)


Batch = dict[Origin, Program]


@dataclass
class _Lead:
    origin: Origin
    program: Program
    worth: float


@dataclass
class Steering:
    known: Knowledge
    seed: int
    reached: set[str] = field(default_factory=set)  # by this part of the search
    _leads: list[_Lead] = field(default_factory=list)
    _count: int = 0

    def note(self, batch: Batch, checked: Outcome) -> None:
        """After the check of these programs as one."""
        own: list[set[str]] = [set() for _ in batch]
        for line, entries in checked.reached.items():
            self.reached.update(entries)
            for position in positions_in(line) if len(batch) > 1 else [0]:
                own[position].update(entries)
        for (origin, program), reached in zip(batch.items(), own, strict=True):
            new = reached - self.known.reached
            if new:
                self.known.note_reached(new)
                worth = sum(_WORTH.get(entry.partition(":")[0], 1.0) for entry in new)
                self._leads.append(_Lead(origin, program, worth / len(program.steps)))
        self._leads = sorted(self._leads, key=lambda lead: -lead.worth)[:_MOST_WAITING]

    def variations(self, beside: Sequence[Program]) -> Batch:
        """Of the best leads that can be joined with these programs. Each variation halves its lead's worth."""
        settings, found = {program.setting for program in beside}, {}
        fitting = [lead for lead in self._leads if lead.program.setting in settings and not lead.program.tests_guards]
        for _ in range(len(beside) // _PROGRAMS_FOR_A_VARIATION if fitting else 0):
            lead = max(fitting, key=lambda lead: lead.worth)
            lead.worth /= 2
            self._count += 1
            origin = Origin(lead.origin.number, self._count)
            program = variation.varied(lead.program, random.Random(f"{self.seed} {origin}"))
            if program:
                found[origin] = program
        return found
