"""Which pass, decomposition or lowering of ``torch.compile`` brings a fault in, and how to turn off that one."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

from torchparity.backends.base import BaseBackend
from torchparity.backends.diagnosis import Optimization, Rerunner, fewest_that_cure
from torchparity.backends.workaround import Change, Defined
from torchparity.common import private_api

# The passes that only make the code faster, by the names that inductor's option `disabled_passes` takes.
_PASSES = (
    "remove_noop_ops", "constant_fold_uniform_value", "pass_pattern_0", "pass_pattern_1", "pass_pattern_2",
    "reorder_for_locality", "reuse_dtype_conversions", "slice_scatter_chunking", "reinplace_inplaceable_ops",
    "group_batch_fusion_passes", "efficient_conv_bn_eval_pass", "remove_identity", "fuse_conv_bn",
)  # fmt: skip
_OPTIONS: dict[str, Any] = {
    "fx_graph_cache": False,  # A custom pass turns it off too, so a lowering could otherwise be blamed for it.
    "emulate_precision_casts": True,
    "pattern_matcher": False,
    "layout_optimization": False,
    "comprehensive_padding": False,
    "split_reductions": False,
    "inplace_buffers": False,
    "allow_buffer_reuse": False,
}
_BROAD_OPTIONS: dict[str, Any] = {"max_fusion_size": 1, "cpp.simdlen": 1}  # no fusion, and no vector instructions
# Of the stages before inductor. torch.compile has no argument for these.
_CONFIG: dict[str, Any] = {
    "torch._dynamo.config.specialize_float": True,
    "torch._dynamo.config.automatic_dynamic_shapes": False,
    "torch._functorch.config.cse": False,
    "torch._functorch.config.backward_pass_autocast": "off",
}
_USE_ATEN = '''\
def use_aten(graph):
    """Inductor calls ATen's own kernel for the nodes that are marked so."""
    for node in graph.nodes:
        made_by = getattr(node.meta.get("original_aten"), "overloadpacket", None)
        is_operator = hasattr(node.target, "overloadpacket") and node.target.namespace == "aten"
        if is_operator and str(made_by).removesuffix("_") in {operators}:
            node.meta["should_fallback"] = True
'''
Usage = Callable[[str], str]  # from inductor's options as source, the user's call


def _with_options(names: Sequence[str], usage: Usage) -> Change:
    options = {name: (_OPTIONS | _BROAD_OPTIONS)[name] for name in names if name not in _PASSES}
    passes = [name for name in names if name in _PASSES]
    options |= {"disabled_passes": ",".join(passes)} if passes else {}
    words = [f"without the pass {name}" if name in passes else f"with {name}={options[name]}" for name in names]
    is_broad = any(name in _BROAD_OPTIONS for name in names)
    return Change(f"compile {' and '.join(words)}", [usage(repr(options))], {"options": options}, is_broad=is_broad)


def _using_aten(operators: Sequence[str], usage: Usage) -> Change:
    option = "post_grad_custom_post_pass"
    lines = ["import workaround", usage(f"{{{option!r}: workaround.use_aten}}")]
    code = _USE_ATEN.replace("{operators}", repr([name.removesuffix("_") for name in operators]))
    summary = f"have inductor call ATen for {' and '.join(operators)}"
    return Change(summary, lines, {"options": {option: Defined("use_aten")}}, code)


def of_inductor(operators: Sequence[str], usage: Usage, rerun: Rerunner) -> Optimization | None:
    def cures(some: Sequence[str]) -> bool:
        return rerun(f"without {some}", _with_options(some, usage)).is_right

    names = fewest_that_cure([*_PASSES, *_OPTIONS], cures)
    if not names:
        own = [name for name in operators if name.startswith("aten.")]
        lowered = fewest_that_cure(own, lambda some: rerun(f"ATen's {some}", _using_aten(some, usage)).is_right)
        if lowered:
            return Optimization(f"the lowering of {' and '.join(lowered)}", _using_aten(lowered, usage))
        names = fewest_that_cure(list(_BROAD_OPTIONS), cures)
    return Optimization(" and ".join(names), _with_options(names, usage)) if names else None


def _with_config(names: Sequence[str]) -> Change:
    lines = [f"{name} = {_CONFIG[name]!r}" for name in names]
    imports = [f"import {home}" for home in dict.fromkeys(name.rpartition(".")[0] for name in names)]
    settings = {"torch_config": {name: _CONFIG[name] for name in names}}
    return Change(f"set {' and '.join(lines)}", [*imports, *lines], settings)


def before_inductor(rerun: Rerunner) -> Optimization | None:
    names = fewest_that_cure(list(_CONFIG), lambda some: rerun(f"with {some}", _with_config(some)).is_right)
    return Optimization(" and ".join(name.rpartition(".")[2] for name in names), _with_config(names)) if names else None


def decomposition(decomposing: BaseBackend, rerun: Rerunner) -> Optimization | None:
    """From torch's own bisector, which is the only way to leave out one decomposition."""
    count = itertools.count()

    def is_right() -> bool:
        return rerun(f"run {next(count)} of torch's bisector", decomposing).is_right

    bisector = private_api.get("torch._inductor.compiler_bisector:CompilerBisector")
    found = bisector.do_bisect(is_right)
    operator = re.search(r"op='([\w.]+)'", str(found.debug_info)) if found else None
    return Optimization(f"the decomposition of {operator[1]}", None) if operator else None
