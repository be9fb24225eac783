"""The dynamo exporter's optimizer, less some of its rules. All that follows is copied into ``workaround.py``."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from onnxscript import ir, optimizer, rewriter
from onnxscript.rewriter.rules import common

FOLDING = "fold_constants"


def rules_by_name() -> dict[str, list[Any]]:
    """The list of default rules is private. A rule that takes its operands in any order is there twice."""

    def pattern(rule: Any) -> str:
        return re.sub(r"anonymous:\d+", "", str(rule._target_pattern))

    public = {name: rule for name, rule in vars(common).items() if isinstance(rule, rewriter.RewriteRule)}
    names = {id(rule): name for name, rule in public.items()}
    turned = {pattern(each): name for name, rule in public.items() if not rule.name for each in rule.commute()}
    found: dict[str, list[Any]] = {}
    for number, rule in enumerate(rewriter._DEFAULT_REWRITE_RULES):
        name = names.get(id(rule)) or turned.get(pattern(rule)) or rule.name or f"rule {number}"
        found.setdefault(name, []).append(rule)
    return found


def optimize_without(path: str | Path, left_out: Collection[str]) -> None:
    rules = [rule for name, same in rules_by_name().items() if name not in left_out for rule in same]
    model = ir.load(path)
    ir.external_data.load_to_model(model)
    optimizer.inline(model)
    for _ in range(2):
        if FOLDING not in left_out:
            optimizer.fold_constants(model, onnx_shape_inference=True)
        if rules:
            rewriter.rewrite(model, rules)
        optimizer.remove_unused_nodes(model)
    weights = Path(f"{path}.data")
    ir.save(model, path, external_data=weights.name if weights.exists() else None)
