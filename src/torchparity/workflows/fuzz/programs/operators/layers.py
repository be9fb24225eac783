"""Operators that combine many values: reductions, products, convolution, pooling, normalisation and attention."""

from torchparity.workflows.fuzz.programs.draw import DoesNotFit, Draw
from torchparity.workflows.fuzz.programs.operators.entry import (
    ANY,
    NUMBER,
    Form,
    Operator,
    calls,
    group,
    methods,
)


def _over(d: Draw) -> str:
    return d.dims() if d.rank and d.rng.random() < 0.8 else ""


def _along(d: Draw) -> str:
    return f"{d.dim}{d.maybe('keepdim=True')}"


def _spread(d: Draw) -> str:
    return f"{d.dims()}{d.maybe('correction=0')}"


def _eps(d: Draw) -> str:
    return d.maybe(f"eps={d.pick(1e-3, 0.1, 1e-6)}")


def _matmul(d: Draw) -> str:
    if d.rank > 1 and d.rng.random() < 0.3:
        return f"{d.tensor(d.pick(1, 2, 3), d.shape[-2])} @ {d.x}"
    batch = d.pick((), d.shape[:-2])
    return f"{d.x} @ {d.tensor(*d.pick((*batch, d.shape[-1], d.pick(1, 2, 3, d.shape[-1])), d.shape[-1:]))}"


def _scaled_product(d: Draw, name: str) -> str:
    columns = d.pick(1, 3, d.shape[-1])
    added, right = d.tensor(columns), d.tensor(*d.shape[:-2], d.shape[-1], columns)
    return f"torch.{name}({added}, {d.x}, {right}{d.maybe(f'beta={d.pick(0, 2)}', f'alpha={d.pick(0.5, -1)}')})"


def _linear(d: Draw) -> str:
    width = d.pick(1, 2, 3, 4, 5)
    return f"F.linear({d.x}, {d.weight(width, d.shape[-1])}, {d.optional(width)})"


def _einsum(d: Draw) -> str:
    equation, shape = d.pick(("...i,ji->...j", (2, d.shape[-1])), ("i...,ij->...j", (d.shape[0], 3)))
    return f"torch.einsum({equation!r}, {d.x}, {d.tensor(*shape)})"


def _convolution(dims: int, is_transposed: bool) -> Operator:
    name = f"conv{'_transpose' * is_transposed}{dims}d"

    def form(d: Draw) -> str:
        if d.rank != dims + 2:
            raise DoesNotFit
        groups = d.pick(1, 1, d.divisor(d.shape[1]))
        each, kernel = d.pick(1, 2, 3), [d.pick(1, 2, 3) for _ in range(dims)]
        channels = (d.shape[1], each) if is_transposed else (each * groups, d.shape[1] // groups)
        padding = "padding=1" if is_transposed else d.pick("padding=1", "padding=1", "padding=2", "padding='same'")
        options = d.maybe("stride=2", padding, "dilation=2", *["output_padding=1"] * is_transposed)
        options += f", groups={groups}" if groups > 1 else ""
        return f"F.{name}({d.x}, {d.weight(*channels, *kernel)}, {d.optional(each * groups)}{options})"

    return Operator(name, "convolution", form, ranks=(dims + 2,))


def _window(d: Draw, *more: str) -> str:
    return f"{d.pick(1, 2, 2, 3)}{d.maybe(f'stride={d.pick(1, 2, 3)}', 'padding=1', 'ceil_mode=True', *more)}"


def _pooling(dims: int) -> list[Operator]:
    def sizes(d: Draw) -> object:
        return tuple(d.pick(1, 2, 3) for _ in range(dims))

    ranks = (dims + 2,)
    divisor = ["divisor_override=2"] * (dims > 1)
    largest = calls("F", f"max_pool{dims}d", lambda d: _window(d, "dilation=2"))
    average = calls("F", f"avg_pool{dims}d", lambda d: _window(d, "count_include_pad=False", *divisor))
    return [
        *group("pooling", largest | calls("F", f"adaptive_max_pool{dims}d", sizes), ranks=ranks),
        *group("pooling", average | calls("F", f"adaptive_avg_pool{dims}d", sizes), ranks=ranks),
    ]


def _interpolate(d: Draw, *modes: str) -> str:
    sizes = tuple(d.pick(1, 2, 3, 5, 8) for _ in d.shape[2:])
    corners = d.maybe("align_corners=True") if "nearest" not in modes else ""
    target = d.pick(f"size={sizes}", f"scale_factor={d.pick(2.0, 0.5, 1.5, 1.0)}")
    return f"F.interpolate({d.x}, {target}, mode={d.pick(*modes)!r}{corners})"


def _batch_norm(d: Draw) -> str:
    channels = d.shape[1]
    mean, variance = d.new((channels,), d.dtype, "any", True), d.new((channels,), d.dtype, "positive", True)
    return f"F.batch_norm({d.x}, {mean}, {variance}, {d.optional(channels)}, {d.optional(channels)}{_eps(d)})"


def _layer_norm(d: Draw) -> str:
    shape = d.shape[-d.pick(1, 1, 2) :]
    return f"F.layer_norm({d.x}, {shape}, {d.optional(*shape)}, {d.optional(*shape)}{_eps(d)})"


def _group_norm(d: Draw) -> str:
    channels = d.shape[1]
    return f"F.group_norm({d.x}, {d.divisor(channels)}, {d.optional(channels)}, {d.optional(channels)}{_eps(d)})"


def _attention(d: Draw) -> str:
    length = d.pick(d.shape[-2], d.shape[-2], 1, 3, 5)
    keys, values = (d.tensor(*d.shape[:-2], length, d.shape[-1]) for _ in range(2))
    mask = d.pick("", ", is_causal=True", None)
    mask = f", attn_mask={d.tensor(d.shape[-2], length)}" if mask is None else mask
    return f"F.scaled_dot_product_attention({d.x}, {keys}, {values}{mask}{d.maybe(f'scale={d.pick(0.25, 1.0)}')})"


def _masked_attention(d: Draw) -> str:
    mask = d.tensor(d.pick(1, d.shape[-2]), d.shape[-2], dtype="bool")
    return f"F.scaled_dot_product_attention({d.x}, {d.same()}, {d.same()}, attn_mask={mask})"


def _reduced(d: Draw) -> str:
    return f"reduction={d.pick('none', 'mean', 'sum')!r}"


def _cross_entropy(d: Draw) -> str:
    classes = d.indices(d.shape[0], *d.shape[2:], high=d.shape[1])
    return f"F.cross_entropy({d.x}, {classes}, {_reduced(d)}{d.maybe('label_smoothing=0.25', 'ignore_index=0')})"


_SUMS: dict[str, Form] = {
    **methods("mean", _over),
    **methods("var std", _spread),
    **methods("logsumexp", Draw.dims),
    **methods("prod", _along),
    "norm": lambda d: f"torch.linalg.vector_norm({d.x}, {d.pick(1, 2, 2, 3, 'torch.inf')}, {d.dims()})",
}
_EXTREMES: dict[str, Form] = {
    **methods("amax amin any all", Draw.dims),
    **methods("argmax argmin", _along),
    "max": lambda d: d.pick(f"{d.x}.max()", f"{d.x}.max({_along(d)}).values"),
    "min": lambda d: d.pick(f"{d.x}.min()", f"{d.x}.min({_along(d)}).values"),
    "count_nonzero": lambda d: f"{d.x}.count_nonzero({d.dim})",
}
_SCANS: dict[str, Form] = {
    **methods("cumsum cumprod logcumsumexp", lambda d: d.dim),
    "diff": lambda d: f"{d.x}.diff(dim={d.dim})",
}
_ORDER: dict[str, Form] = {
    "sort": lambda d: f"{d.x}.sort(dim={d.dim}{d.maybe('descending=True')}).values",
    "topk": lambda d: f"{d.x}.topk({d.between(1, d.size)}, {d.dim}{d.maybe('largest=False')}).values",
    "argsort": lambda d: f"{d.x}.argsort({d.dim}{d.maybe('descending=True')})",
    "median": lambda d: f"{d.x}.median({_along(d)}).values",
    "kthvalue": lambda d: f"{d.x}.kthvalue({d.between(1, d.size)}, {d.dim}).values",
    "cummax": lambda d: f"{d.x}.cummax({d.dim}).values",
}
_PRODUCTS: dict[str, Form] = {"matmul": _matmul, "linear": _linear, "einsum": _einsum}
_MATRIX_PRODUCTS: dict[str, Form] = {
    "mm": lambda d: f"torch.mm({d.x}, {d.tensor(d.shape[-1], d.pick(1, 2, d.shape[-1]))})",
    "addmm": lambda d: _scaled_product(d, "addmm"),
}
_BATCHED_PRODUCTS: dict[str, Form] = {
    "bmm": lambda d: f"torch.bmm({d.x}, {d.tensor(d.shape[0], d.shape[-1], d.pick(1, 2, 3))})",
    "baddbmm": lambda d: _scaled_product(d, "baddbmm"),
}
_RESIZING: dict[str, Form] = {
    "interpolate_nearest": lambda d: _interpolate(d, "nearest", "nearest", "nearest-exact"),
    "interpolate": lambda d: _interpolate(d, *(("linear",) if d.rank == 3 else ("bilinear", "bilinear", "bicubic"))),
}
_NORMS: dict[str, Form] = {
    **methods("softmax log_softmax", lambda d: d.dim),
    "layer_norm": _layer_norm,
    "rms_norm": lambda d: f"F.rms_norm({d.x}, {d.shape[-1:]}, {d.optional(d.shape[-1])}{_eps(d)})",
    "normalize": lambda d: f"F.normalize({d.x}, {d.pick(2.0, 2.0, 1.0)}, {d.dim})",
}
_CHANNEL_NORMS: dict[str, Form] = {
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "instance_norm": lambda d: f"F.instance_norm({d.x}, weight={d.optional(d.shape[1])}{_eps(d)})",
}
_LOSSES: dict[str, Form] = {
    **calls("F", "mse_loss l1_loss smooth_l1_loss", lambda d: f"{d.same()}, {_reduced(d)}"),
    "cosine_similarity": lambda d: f"F.cosine_similarity({d.x}, {d.same()}, {d.dim})",
    "cross_entropy": _cross_entropy,
}

OPERATORS = [
    *group("reduction", methods("sum", _over), dtypes=ANY),
    *group("reduction", _SUMS),
    *group("reduction", _EXTREMES, dtypes=NUMBER),
    *group("scan", _SCANS, dtypes=NUMBER),
    *group("order", _ORDER, needs_distinct=True),
    *group("product", _PRODUCTS),
    *group("product", _MATRIX_PRODUCTS, ranks=(2,)),
    *group("product", _BATCHED_PRODUCTS, ranks=(3,)),
    *(_convolution(dims, is_transposed) for dims, is_transposed in ((1, False), (2, False), (1, True), (2, True))),
    *_pooling(1),
    *_pooling(2),
    *group("pooling", _RESIZING, ranks=(3, 4, 4)),
    *group("normalisation", _NORMS),
    *group("normalisation", _CHANNEL_NORMS, ranks=(3, 4, 4)),
    *group("attention", {"attention": _attention, "masked_attention": _masked_attention}, ranks=(3, 4, 4)),
    *group("loss", _LOSSES, ranks=(2, 2, 3)),
]
