"""A user's own back end: an object with ``prepare``, a class of one, or a compiler for ``torch.compile``."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import PrivateAttr

from torchparity.backends.base import BaseBackend
from torchparity.backends.diagnosis import FaultStage, Rerunner, Script
from torchparity.backends.protocol import Backend, Request
from torchparity.backends.torch.compiled import Compiled
from torchparity.common.errors import UsageError, describe
from torchparity.models import names
from torchparity.results import provenance
from torchparity.results.record import Stage

if TYPE_CHECKING:
    import torch


class _IsAModule(UsageError):
    """Its message needs no preface."""


class UserBackend(Compiled):
    """``module:object``. Until a worker has imported it, it counts as a compiler, which can do the most."""

    may_edit_model = True
    preload = []

    def resolve(self) -> BaseBackend:
        return self.adopt(names.resolve(names.split(self.base)))

    def adopt(self, value: Any) -> BaseBackend:
        import torch

        is_module = issubclass(value if inspect.isclass(value) else type(value), torch.nn.Module)
        if is_module and not hasattr(value, "prepare"):
            raise _IsAModule(
                f"{self.base} is a module, and no back end. To compare it with the model, pass it as candidate=, "
                "or name it with --candidate"
            )
        if inspect.isclass(value) and hasattr(value, "prepare"):
            with provenance.users_code():
                value = value(**self.options)
        if isinstance(value, Backend):
            kind = _TrainableObject if getattr(value, "supports_training", False) else _Object
            adopted = kind(
                base=self.base, precision=self.precision, tolerance=self.tolerance, workaround=self.workaround
            )
            adopted._prepare = value.prepare
            return adopted
        if not callable(value):
            raise UsageError(
                f"{self.base} is no back end: it needs a prepare(request) method, or to be a torch.compile back end"
            )
        compiler = _Function(**dict(self))
        compiler._function = value
        return compiler

    def validate_for(self, device_type: str) -> None:
        names.check(self.base, "back end")

    def preflight(self, device: "torch.device") -> None:
        try:
            self.resolve()
        except _IsAModule:
            raise
        except (Exception, SystemExit) as error:
            raise UsageError(f"cannot load back end {self.base}: {describe(error)}") from None

    def sources(self) -> dict[str, str]:
        return names.sources([self.base])


def adopt(value: Any) -> BaseBackend:
    """For an object that is at hand, and has no ``module:object`` name."""
    return UserBackend(base=getattr(value, "__name__", type(value).__name__)).adopt(value)


class _Function(Compiled):
    may_edit_model = True

    def scripts(self, request: Request, failed_at: Stage, compiler: str = "") -> list[Script]:
        return [_importing(script, self.base) for script in super().scripts(request, failed_at, _source(self.base))]


class _Object(BaseBackend):
    _prepare: Callable[[Request], Callable[..., Any]] = PrivateAttr()

    may_edit_model = True

    def prepare(self, request: Request) -> Callable[..., Any]:
        with provenance.users_code():
            return self._prepare(request)

    def find_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
        return FaultStage.BACKEND, "a back end of your own is one stage"

    def scripts(self, request: Request, failed_at: Stage) -> list[Script]:
        return [_importing(Script.through_torchparity(_source(self.base), request), self.base)]


class _TrainableObject(_Object):
    supports_training = True


def _source(text: str) -> str:
    """An expression that gives the object which ``text`` names."""
    name = names.split(text)
    home = f"run_path({str(Path(name.home).resolve())!r})" if name.is_file else f"run_module({name.home!r})"
    first, dot, rest = name.member.partition(".")
    return f"runpy.{home}[{first!r}]{dot}{rest}"


def _importing(script: Script, text: str) -> Script:
    return replace(script, imports=["import runpy", *script.imports], needs=[text, *script.needs])
