"""Writing a failing program as a script that runs without torchparity, and proving that it fails."""

import re
import runpy
import textwrap
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import torch

from torchparity.backends.base import Backend
from torchparity.backends.compiled import Compiled
from torchparity.backends.spec import DYNAMO_ONNX, TORCHSCRIPT_ONNX, BackendSpec
from torchparity.errors import describe
from torchparity.explain.journal import Outcome, gist
from torchparity.explain.program import Program
from torchparity.explain.record import DATA, SCRIPT, Explanation
from torchparity.files import write_text
from torchparity.models import names
from torchparity.results.record import Status
from torchparity.runner import machine
from torchparity.verdict.observe import OUTPUT
from torchparity.verdict.reference import Reference

_WIDTH = 110


@dataclass(frozen=True)
class Draft:
    program: Program
    reference: Reference
    fault: Outcome
    spec: BackendSpec
    backend: Backend
    threads: int

    @property
    def needs(self) -> list[str]:
        own = [self.spec.base] if self.spec.is_users else []
        own += ["torchparity"] if own and not isinstance(self.backend, Compiled) else []
        return [*self.program.needs, *own]

    def write(self, folder: Path, found: Explanation, *, stored_graph: bool = False) -> None:
        """``stored_graph`` has the script load the ONNX file beside it, where it would export one."""
        subject = self.reference.subject
        autocast = f', torch.autocast("{subject.device.type}", {subject.autocast_dtype})'
        values: dict[str, Any] = {
            "header": self._header(found),
            "code": self.program.code,
            "onnx": self.spec.is_onnx,
            "stored_graph": stored_graph,
            "own_backend": self._own_backend(),
            "compiles": isinstance(self.backend, Compiled),
            "seed": subject.seed,
            "threads": self.threads,
            "training": subject.training,
            "grad_inputs": sorted(self.reference.grad_inputs),
            "autocast": autocast if subject.autocast_dtype else "",
            "parity_options": ", training=True" if subject.training else "",
            "marked": {},
            "settings": [],
        } | (self._onnx_values() if self.spec.is_onnx else self._compile_values())
        if subject.device.type == "cuda":
            values["settings"].append("torch.backends.cudnn.allow_tf32 = False")
        if self.spec.base == TORCHSCRIPT_ONNX and re.search("Transformer|MultiheadAttention", self.program.code):
            values["settings"].append("torch.backends.mha.set_fastpath_enabled(False)")
        environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
        template = environment.from_string(Path(__file__).with_suffix(".py.jinja").read_text(encoding="utf-8"))
        write_text(folder / SCRIPT, template.render(values))
        data = {"weights": self.program.weights, "inputs": self.program.inputs, "allowed": self._allowed()}
        torch.save(data, folder / DATA)

    def _header(self, found: Explanation) -> list[str]:
        verb = {Status.FAIL_ACCURACY: "differs from eager", Status.CRASH: "crashes"}.get(self.fault.status, "fails")
        facts = machine.environment(self.threads).machine
        paragraphs = [
            f"{found.operator or 'This module'} {verb} with {self.spec.base} (stage: {found.stage}).",
            self.fault.detail,
            "",
            f"Run it with {DATA} beside it. It exits with 0 once the fault is gone.",
            *([f"It also needs: {', '.join(self.needs)}."] if self.needs else []),
            f"Seen with {', '.join(f'{name} {version}' for name, version in found.versions.items())}",
            f"on {facts['platform']}, {facts['cpu']}, device {self.reference.subject.device}.",
        ]
        printable = ("".join(c if c.isprintable() else " " for c in text) for text in paragraphs)
        return [line for text in printable for line in textwrap.wrap(text, _WIDTH) or [""]]

    def _allowed(self) -> list[dict[str, torch.Tensor]]:
        """For each input, the verdict's bound on the outputs and on whatever else was found wrong."""
        found = []
        for answer in self.reference.answers:
            bands = answer.values | answer.effects
            wanted = [name for name in bands if name.startswith(f"{OUTPUT}[") or name == self.fault.output]
            bounds = {name: torch.as_tensor(bands[name].allowed(), dtype=torch.float64) for name in wanted}
            if self.fault.output and self.fault.output.startswith(("argument ", "buffer ")):
                bounds.setdefault(self.fault.output, torch.zeros(()))  # Eager leaves it as it was.
            found.append(bounds)
        return found

    def _own_backend(self) -> str:
        if not self.spec.is_users:
            return ""
        name = names.split(self.spec.base)
        home = f"run_path({str(Path(name.home).resolve())!r})" if name.is_file else f"run_module({name.home!r})"
        first, dot, rest = name.member.partition(".")
        return f"runpy.{home}[{first!r}]{dot}{rest}"

    def _compile_values(self) -> dict[str, Any]:
        if not isinstance(backend := self.backend, Compiled):
            return {}
        options = {"mode": self.spec.mode, "options": self.spec.options, "fullgraph": self.spec.fullgraph}
        options = {key: value for key, value in (options | {"dynamic": backend.all_dynamic}).items() if value}
        switches = ["fallback_random", *(["freezing"] if backend.freezing else [])]
        return {
            "compile_options": f"backend={self._own_backend() or repr(self.spec.base)}"
            + "".join(f", {key}={value!r}" for key, value in options.items()),
            "marked": {name: list(dims) for name, dims in self.reference.subject.dynamic_dims().items()},
            "settings": [
                "from torch._inductor import config",
                *(f"config.{switch} = True" for switch in switches),
            ],
        }

    def _onnx_values(self) -> dict[str, Any]:
        from torchparity.backends import onnx_runtime

        subject, spec = self.reference.subject, self.spec
        inputs, dynamic = subject.example.tensors(), subject.dynamic_dims()
        options: dict[str, Any] = {"dynamo": spec.base == DYNAMO_ONNX}
        options |= {"verbose": False} if spec.base == DYNAMO_ONNX else {}
        options |= {"opset_version": spec.opset} if spec.opset else {}
        if dynamic and spec.base == DYNAMO_ONNX:
            options["dynamic_shapes"] = tuple(dynamic.get(name) for name in inputs)
        elif dynamic:
            options["dynamic_axes"] = dynamic
        tensors = [*inputs.values(), *self.reference.example_output]
        return {
            "names": list(inputs),
            "export_options": ", ".join(f"{key}={value!r}" for key, value in (options | spec.export_options).items()),
            "checker": spec.checker,
            "session_lines": [_session_line(key, value) for key, value in spec.session_options.items()],
            "providers": onnx_runtime.providers(spec, subject.device),
            "numpy_serves": not any(t.dtype == torch.bfloat16 or t.is_complex() for t in tensors),
        }


def _session_line(key: str, value: str | int | bool) -> str:
    if "." in key:
        return f"options.add_session_config_entry({key!r}, {str(int(value) if isinstance(value, bool) else value)!r})"
    enums = {"graph_optimization_level": "GraphOptimizationLevel", "execution_mode": "ExecutionMode"}
    return f"options.{key} = " + (f"onnxruntime.{enums[key]}.{value}" if key in enums else repr(value))


def shows(script: Path, fault: Outcome) -> bool:
    """Run a script, and say whether it fails for the right reason. A crash does not return."""
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception as error:
        traceback.print_exc()
        if fault.status == Status.FAIL_ACCURACY:
            raiser = traceback.extract_tb(error.__traceback__)[-1].name
            return isinstance(error, AssertionError) and raiser in ("compare", "assert_parity")
        return gist(describe(error)) == gist(fault.detail)
    return False
