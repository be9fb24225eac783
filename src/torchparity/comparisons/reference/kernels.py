"""What kind of error an honest kernel of each operator may make."""

from typing import Any

import torch

from torchparity.calls.flow import name_of

# These copy, select or fill in values, and never round them.
_EXACT = frozenset(
    """
    clone copy cat stack repeat flip roll tril triu constant_pad_nd pixel_shuffle pixel_unshuffle im2col
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    index index_select gather take embedding masked_select where masked_fill masked_scatter index_fill index_copy
    select_scatter slice_scatter select_backward slice_backward threshold_backward hardtanh_backward
    upsample_nearest1d upsample_nearest2d upsample_nearest3d max_pool2d_with_indices max_pool3d_with_indices
    neg abs relu clamp clamp_min clamp_max hardtanh maximum minimum max min amax amin sort topk nan_to_num nextafter
    empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros zero ones ones_like new_ones
    full full_like new_full fill scalar_tensor eye
    """.split()  # noqa: SIM905
)
# Runtimes compute these to an absolute accuracy, so the far tail may be wrong by many times its own size.
_BOUNDED = frozenset(
    """
    sigmoid tanh erf erfc sin cos acos asin atan atan2 elu celu hardsigmoid log_sigmoid_forward
    _softmax _safe_softmax _log_softmax special_ndtr
    """.split()  # noqa: SIM905
)
_BOUNDED_TIMES_INPUT = frozenset({"gelu", "silu", "mish", "hardswish", "glu"})
_BOUNDED_SLOPES = frozenset(f"{name}_backward" for name in (*_BOUNDED_TIMES_INPUT, "softplus", "elu", "log_sigmoid"))
_USUAL_TAIL = 16  # Up to about this input, such a function has not yet rounded to its limit.


def is_exact(func: Any, args: tuple[Any, ...], result: Any) -> bool:
    name = name_of(func)
    if name in ("_to_copy", "copy") and isinstance(result, torch.Tensor):
        source = args[0] if name == "_to_copy" else args[1]
        return not isinstance(source, torch.Tensor) or source.element_size() <= result.element_size()
    return name in _EXACT


def absolute_scale(func: Any, args: tuple[Any, ...], result: torch.Tensor) -> torch.Tensor | float | None:
    """What an operator's error is in proportion to, where that is not its own result."""
    name = name_of(func)
    if name in _BOUNDED:
        return 1.0
    if name in _BOUNDED_TIMES_INPUT:  # One that works in place has overwritten its input.
        return args[0].abs().nan_to_num(0, 0, 0).clamp(min=1) if args[0].shape == result.shape else 1.0
    if name in _BOUNDED_SLOPES:  # The slope multiplies a gradient, and has a term in proportion to the input.
        gradient = args[0].abs().nan_to_num(0, 0, 0)
        return _USUAL_TAIL * (gradient if gradient.shape == result.shape else float(gradient.max()))
    if name.startswith("_fft") or "rnn" in name or "lstm" in name or "gru" in name:
        return float(result.abs().nan_to_num(0, 0, 0).max())
    return None
