"""The options of ``check``, ``bench``, ``explain`` and ``bisect``. Flags and the config both fill them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from torchparity.backends.registry import DEFAULT_BACKENDS, EXPORTERS, FILE_FLAGS, NAMES
from torchparity.common import flags as o
from torchparity.common.axes import CANDIDATE, SCENARIOS, SHAPES, choose, parse_mode
from torchparity.comparisons.metrics.requirement import METRICS
from torchparity.models.suites.registry import SUITES

if TYPE_CHECKING:
    from torchparity.results.record import Case

AXES = ("mode", "dtype", "shapes", "backend", "scenario")  # Each combination of their values is a case.
_Words = list[str]


@dataclass(frozen=True, kw_only=True)
class CheckOptions(o.Variant):
    targets: Annotated[_Words, Argument(metavar="TARGET", show_default=False)] = o.repeatable()
    backend: Annotated[
        _Words,
        Option(
            metavar="NAME",
            help=f"{', '.join(NAMES)}, another torch.compile back end, a name from the config, or module:object. "
            "Repeatable. [default: the first three]",
        ),
    ] = o.repeatable()
    onnx: Annotated[
        list[Path],
        Option(
            metavar="FILE",
            help="Check this ONNX file, or hf:OWNER/NAME/PATH, against the TARGET; with --generate, a folder too. "
            "Repeatable.",
        ),
    ] = o.repeatable()
    pt2: Annotated[
        list[Path], Option(metavar="FILE", help="Check this exported program or AOTInductor package likewise.")
    ] = o.repeatable()
    pte: Annotated[list[Path], Option(metavar="FILE", help="Check this ExecuTorch program likewise.")] = o.repeatable()
    candidate: Annotated[
        _Words,
        Option(
            metavar="FILE:function",
            help="Check another implementation against the TARGET. The function gets a copy of the model, or takes no "
            "argument, and returns a module or a function. Repeatable.",
        ),
    ] = o.repeatable()
    data: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="Real inputs: .txt, .csv, .jsonl, .parquet, .npz, .safetensors, a folder of images or WAV files, "
            "or file.py:function.",
        ),
    ] = None
    column: Annotated[_Words, Option(metavar="NAME", help="A column of --data with the input. Repeatable.")] = (
        o.repeatable()
    )
    label_column: Annotated[str | None, Option(metavar="NAME", help="The column with the labels. [default: label]")] = (
        None
    )
    encoding: o.Encoding = None
    require: Annotated[
        _Words,
        Option(
            metavar="'METRIC>=X'",
            help=f"For a lossy model, in place of the element-wise rule: {', '.join(METRICS)}, or file.py:function. "
            "worst(METRIC) bounds the worst example, and p5(METRIC) a percentile. Repeatable.",
        ),
    ] = o.repeatable()
    output: Annotated[
        _Words, Option(metavar="NAME", help="An output that --require judges, and that a file must have. Repeatable.")
    ] = o.repeatable()
    target: Annotated[_Words, Option("--target", metavar="TARGET", help="A TARGET that begins with a dash.")] = (
        o.repeatable()
    )
    suite: Annotated[_Words, Option(metavar="NAME", help=f"{', '.join(SUITES)}. Repeatable.")] = o.repeatable()
    model: Annotated[_Words, Option(metavar="NAME", help="Only this model of --suite. Repeatable.")] = o.repeatable()
    filter: Annotated[_Words, Option("-k", "--filter", metavar="REGEX", help="Only models that match.")] = (
        o.repeatable()
    )
    exclude: Annotated[_Words, Option("-x", "--exclude", metavar="REGEX", help="No models that match.")] = (
        o.repeatable()
    )
    tier: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Operators: pull-request for the common ones; nightly for all, in float32, int64 and bool; "
            "compiler for all, in float32, bfloat16 and int64, with gradients.",
        ),
    ] = None
    dtype: o.DTypes = o.repeatable()
    device: o.Devices = o.repeatable()
    training: Annotated[
        bool, Option("--training", help="Compare gradients and buffers too; short for --mode training.")
    ] = False
    mode: o.Modes = o.repeatable()
    performance: Annotated[bool, Option("--performance", help="Time the back ends as well.")] = False
    scenario: Annotated[_Words, Option(metavar="NAME", help="accuracy or performance. Repeatable.")] = o.repeatable()
    repeat: o.Repeat = None
    dynamic_batch: Annotated[bool, Option("--dynamic-batch", help="Export once and run at several batch sizes.")] = (
        False
    )
    shapes: Annotated[_Words, Option(metavar="KIND", help="static, dynamic or dynamic_batch. Repeatable.")] = (
        o.repeatable()
    )
    batch_size: o.BatchSize = None
    precision: Annotated[
        str | None,
        Option(
            metavar="DTYPE", help="Accept the rounding of float16, bfloat16 or float32. [default: an ONNX file's own]"
        ),
    ] = None
    tolerance: Annotated[
        float | None, Option(metavar="SHARE", help="Accept errors up to this share of an output's largest value.")
    ] = None
    tolerance_reason: Annotated[str | None, Option(metavar="TEXT", help="Why; shown with the result.")] = None
    search: Annotated[
        str | None,
        Option(metavar="LEVEL", help="How far to look for a failing input: off, normal or extreme. [default: normal]"),
    ] = None
    input: Annotated[
        Path | None, Option(metavar="FILE", help="Check this saved input (.safetensors) in place of the search.")
    ] = None
    strict: Annotated[
        bool, Option("--strict", help="Make a case inconclusive if an output, a size or a branch went unchecked.")
    ] = False
    keep_exports: Annotated[
        bool, Option("--keep-exports", help="Keep the exported files, in exports/ under --out.")
    ] = False

    def flags(self) -> list[str]:
        return [*self.targets, *o.Options.flags(replace(self, targets=[]))]

    @property
    def files(self) -> dict[str, Path]:
        """The existing files to check, by the name of their back end. Several of a kind are named ``BACKEND=FILE``."""
        given = {name: list(dict.fromkeys(getattr(self, flag))) for flag, name in FILE_FLAGS.items()}
        return {f"{n}={path}" if len(paths) > 1 else n: path for n, paths in given.items() for path in paths}

    @property
    def keeps_sizes(self) -> bool:
        """``--shapes static`` is the default, but a file's own dynamic axes are checked unless it is given."""
        return any(text.strip().casefold() == "static" for text in self.shapes)

    def resolved(self, configured: "CheckOptions | None" = None) -> "CheckOptions":
        """With every axis as a list in its stored spelling. The config, then the defaults, fill what is not given.

        ``dtype`` may stay empty, since its default is the suite's.
        """
        usual = configured.resolved() if configured else _DEFAULTS
        if self.provider and usual.backend == _DEFAULTS.backend:
            usual = replace(usual, backend=list(EXPORTERS))
        scenarios = {choose("scenario", text, SCENARIOS) for text in self.scenario}
        given = {
            "mode": [*map(parse_mode, self.mode), *["training"] * self.training],
            "dtype": self.dtype,
            "shapes": [choose("shapes", text.replace("-", "_"), SHAPES) for text in self.shapes]
            + ["dynamic_batch"] * self.dynamic_batch,
            "backend": [*self.backend, *self.files, *(CANDIDATE + name for name in self.candidate)],
            "scenario": sorted({*(scenarios or ["accuracy"]), "performance"} if self.performance else scenarios),
        }
        axes: dict[str, Any] = {name: list(dict.fromkeys(given[name])) or getattr(usual, name) for name in AXES}
        axes |= {name: getattr(self, name) or getattr(usual, name) for name in ("generate", "max_new_tokens")}
        return replace(self, **axes, training=False, dynamic_batch=False, performance=False)

    def narrowed(self, case: "Case", configured: "CheckOptions | None" = None) -> "CheckOptions":
        """The options that plan this case and no other."""
        usual = (configured or CheckOptions()).resolved()
        usual = replace(usual, dtype=usual.dtype or ["float32"], backend=[])
        axes: dict[str, Any] = {name: [getattr(case, name)] for name in AXES}
        axes = {name: [] if values == getattr(usual, name) else values for name, values in axes.items()}
        for flag, name in FILE_FLAGS.items():
            axes[flag] = getattr(self, flag) if case.backend == name else []
            axes["backend"] = [] if axes[flag] else axes["backend"]
        axes["candidate"] = []
        if case.backend.startswith(CANDIDATE):
            axes["backend"], axes["candidate"] = [], [case.backend.removeprefix(CANDIDATE)]
        for name, value in (("mode", "training"), ("shapes", "dynamic_batch")):
            axes[value] = axes[name] == [value]  # These have a shorter flag of their own.
            axes[name] = [] if axes[value] else axes[name]
        if self.keeps_sizes and case.shapes == "static" and case.backend in self.files:
            axes["shapes"] = ["static"]
        if case.suite:
            axes |= {"suite": [case.suite], "model": [case.model]}
        else:
            axes["target" if case.model.startswith("-") else "targets"] = [case.model]
        cleared: dict[str, Any] = {name: [] for name in ("targets", "target", "suite", "model", "filter", "exclude")}
        return replace(
            self,
            **cleared | axes,
            tier=None,
            device=o.parse_devices(self.device)[1][:1],
            freezing="freezing" in case.variant,
            compile_mode=self.compile_mode if "compile_mode" in case.variant else None,
            provider=self.provider if "provider" in case.variant else None,
            performance=False,
            repeat=self.repeat if case.scenario == "performance" else None,
            keep_exports=False,
        )


_DEFAULTS = CheckOptions(mode=["inference"], shapes=["static"], backend=list(DEFAULT_BACKENDS), scenario=["accuracy"])
