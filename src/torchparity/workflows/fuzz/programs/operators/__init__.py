"""The operators that programs are made of, each with a kind and a way to apply it to a value."""

from torchparity.workflows.fuzz.programs.operators import elementwise, layers, layout, rarer
from torchparity.workflows.fuzz.programs.operators.entry import Operator

OPERATORS: dict[str, Operator] = {
    operator.name: operator
    for operator in (*elementwise.OPERATORS, *layout.OPERATORS, *layers.OPERATORS, *rarer.OPERATORS)
}
KINDS: dict[str, list[str]] = {
    kind: [name for name, operator in OPERATORS.items() if operator.kind == kind]
    for kind in dict.fromkeys(operator.kind for operator in OPERATORS.values())
}
VIEW_KINDS = ("view", "transpose", "slice")

# What most models are made of. Their pairs are tried first.
_COMMON = """
    add sub mul div pow neg abs exp log sqrt rsqrt sin cos floor clamp maximum minimum where masked_fill gt eq float
    long relu sigmoid tanh gelu silu leaky_relu view reshape flatten unsqueeze squeeze expand contiguous transpose
    permute t slice select narrow split chunk clone flip roll repeat tril cat stack pad gather index_select index
    scatter scatter_add add_ mul_ copy_ relu_ assign_slice sum mean amax max min var argmax cumsum sort matmul bmm
    linear conv2d max_pool2d avg_pool2d softmax log_softmax layer_norm batch_norm attention
"""
# What many models have besides. Their pairs come next.
_USUAL = """
    square reciprocal erf sign round remainder floor_divide lt elu hardtanh hardswish softplus double zeros_like
    ones_like unflatten unfold diagonal unbind triu repeat_interleave pad_edges embedding index_add index_put sub_
    div_ clamp_ fill_ masked_fill_ amin argmin std prod norm logsumexp topk mm addmm einsum conv1d conv_transpose2d
    adaptive_avg_pool2d interpolate group_norm rms_norm
"""
COMMON = _COMMON.split()
USUAL = [*COMMON, *_USUAL.split()]


def of_kinds(*kinds: str) -> list[str]:
    return [name for kind in kinds for name in KINDS[kind]]
