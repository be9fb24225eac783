"""``--candidate``: the user's other implementation of the model, which is checked like an export of it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pydantic import PrivateAttr

from torchparity.backends.base import BaseBackend
from torchparity.backends.protocol import Prepared, Request
from torchparity.calls.quantity import Kind
from torchparity.common.errors import UsageError
from torchparity.models import names

if TYPE_CHECKING:
    import torch

    from torchparity.models.decoding import Generation


class Candidate(BaseBackend):
    function: str | None = None  # as `file.py:function`
    _given: Any = PrivateAttr(None)  # in its place, the object itself

    supports_training = may_edit_model = is_handwritten = True
    side_effects = (Kind.ARGUMENT, Kind.BUFFER)
    preload = ["torchparity.backends.candidate.running"]

    @classmethod
    def of(cls, value: Any) -> "Candidate":
        """For an object that is at hand, and has no ``file.py:function`` name."""
        if not callable(value):
            raise UsageError(f"a candidate is a module or a function, not {type(value).__name__}")
        candidate = cls(base="candidate")
        candidate._given = value
        return candidate

    def validate_for(self, device_type: str) -> None:
        if not self.function:
            raise UsageError("name the candidate with --candidate FILE:function, or in the config with function = ...")
        names.check(self.function, "candidate")
        if names.split(self.function).library:
            raise UsageError(f"{self.function} is no candidate: write a function that returns that model")

    def preflight(self, device: "torch.device") -> None:
        from torchparity.backends.candidate.surroundings import Surroundings

        try:
            with Surroundings(device).applied():
                self.of(self._value())
        except UsageError as error:
            raise UsageError(f"{self.function}: {error}") from None
        except (Exception, SystemExit):
            return  # Its own cases report that, so that one broken file among many does not stop the run.

    def sources(self) -> dict[str, str]:
        return names.sources([self.function]) if self.function else {}

    def least_memory(self, weights: int, *, is_half: bool) -> int:
        """It gets a copy of the model, or has weights of its own."""
        return weights

    def _value(self) -> Any:
        return names.resolve(names.split(self.function)) if self.function else self._given

    def prepare(self, request: Request) -> Prepared:
        from torchparity.backends.candidate import running

        return running.prepare(self._value, request)

    def prepare_generation(self, request: Request, generation: "Generation") -> Callable[..., Any]:
        return self.prepare(request)
