"""The layout of ``--help``: commands and flags in groups by task, and examples."""

import re
from typing import Any

from typer.core import TyperCommand, TyperGroup

COMMANDS = {
    "Check your own model": {
        "check": "Compare a model with its export or compilation.",
        "explain": "Find the layer, operator and line where it goes wrong.",
        "bisect": "Find the release of a package that changed a result.",
    },
    "Gate a repository": {
        "init": "Add a config, Nox sessions and a GitHub workflow.",
        "compare": "Compare a run with an earlier one, for results and speed.",
        "merge": "Combine the shards of a run.",
        "report": "Write a run's reports again.",
    },
    "Test an exporter, compiler or runtime": {
        "bench": "Check and time suites of operators and models.",
        "fuzz": "Search for faults with random programs.",
        "sweep": "Predict and measure memory and throughput by batch size.",
        "finetune": "Check that compiled training learns as eager does.",
        "amp": "Check mixed-precision training, bit for bit.",
    },
}

_MAIN = {
    "check": "backend onnx generate data require performance candidate",
    "explain": "backend onnx candidate generate data require input",
    "bisect": "package good bad backend cache",
    "bench": "quick suite backend model filter performance",
}
_RUN_GROUPS = {
    "Results": "out keep_exports inductor_log expected update_expected record_load_failures",
    "Running": "jobs timeout check_timeout resume shard list_cases",
}
_CHECK_GROUPS = {
    "Models": "target candidate workaround pt2 pte suite model filter exclude tier samples reduced pretrained seed",
    "Modes, dtypes and devices": "training mode dtype device provider freezing compile_mode channels_last",
    "Inputs and shapes": "dynamic_batch shapes batch_size seq_len max_new_tokens search input",
    "Real data": "data column label_column encoding output",
    "What counts as a pass": "strict precision tolerance tolerance_reason",
    "Timing": "scenario repeat threads take_turns",
}

EXAMPLES = {
    "check": {
        "Check a model on both ONNX exporters and inductor": "check model.py:build",
        "Check a quantised file on real inputs": (
            "check model.py:build --onnx int8.onnx --data inputs.npz --require 'cosine>=0.98'"
        ),
        "Compare a rewritten model with the original": "check model.py:build --candidate rewrite.py:fuse",
        "Check each step of generation": "check hf:distilbert/distilgpt2 --generate --backend dynamo-onnx",
    },
    "explain": {"Locate the fault that `check` found": "explain model.py:build --backend dynamo-onnx"},
    "bisect": {
        "Find the release that broke a model": (
            "bisect model.py:build --backend dynamo-onnx --package onnxscript --good 0.6.0 --bad 0.7.2"
        )
    },
    "init": {"In the root of your repository": "init"},
    "compare": {"Compare two runs of `check --performance`": "compare reports/old reports/new"},
    "merge": {"Combine the runs of --shard 1/2 and --shard 2/2": "merge shards/1 shards/2 --out merged"},
    "report": {"Write the reports of an interrupted run": "report reports/check"},
    "bench": {
        "Check and time two real models": "bench --quick",
        "Test your own back end on the common operators": (
            "bench --suite operators --tier pull-request --backend my_backend.py:Backend"
        ),
    },
    "fuzz": {
        "Search for five minutes": "fuzz --backend inductor --seconds 300",
        "Check the same programs each time": "fuzz --backend my_backend.py:Backend --programs 1000 --seed 1",
    },
    "sweep": {"Find the largest batch that fits": "sweep --model alexnet --mode train --memory-budget 2GiB"},
    "finetune": {"Train a small image model with and without inductor": "finetune --task cv_classification"},
    "amp": {"Check one level with a dynamic loss scale": "amp --opt-level O2 --loss-scale dynamic"},
}


def _without_limits(text: str) -> str:
    """Ranges such as ``0<=x<=4294967294`` help nobody until they are broken, and the error then states them."""
    return re.sub(r" *\[\]$", "", re.sub(r"(; )?([\d.]+<=)?x[<>]=[\d.]+\]$", "]", text))


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        name = self.name or ""
        formatter.write_paragraph()
        formatter.write_heading("Examples" if len(EXAMPLES[name]) > 1 else "Example")
        for purpose, line in EXAMPLES[name].items():
            formatter.write(f"  # {purpose}.\n  torchparity {line}\n")
        found = {each.name: each.get_help_record(ctx) for each in self.get_params(ctx)}
        records = {flag: (record[0], _without_limits(record[1])) for flag, record in found.items() if record}
        arguments = [each.name for each in self.params if each.param_type_name == "argument"]  # in the usage line
        groups = ({"Main options": _MAIN[name]} | _CHECK_GROUPS if name in _MAIN else {}) | _RUN_GROUPS
        listed = {flag for flags in groups.values() for flag in flags.split()}
        others = [flag for flag in records if flag not in (*listed, *arguments, "help")]
        for title, flags in ({"Options": others} | {title: flags.split() for title, flags in groups.items()}).items():
            if rows := [records.pop(flag) for flag in flags if flag in records]:
                with formatter.section(title):
                    formatter.write_dl(rows)


class Commands(TyperGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, summaries in COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(8), summary) for name, summary in summaries.items()])
        with formatter.section("Options"):
            formatter.write_dl([record for each in self.get_params(ctx) if (record := each.get_help_record(ctx))])
