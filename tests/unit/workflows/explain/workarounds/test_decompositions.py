"""In eager, each replacement gives what the call that it replaces does."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchparity.workflows.explain.workarounds import decompositions, rewrites

PLACES = torch.tensor([1, 1, 3, 1, 0, 2])


def with_specials(x):
    return x.flatten().index_put((torch.tensor([1, 9, 14]),), torch.tensor([math.nan, 0.0, -0.0])).view(x.shape)


def packed(x):
    sequences = nn.utils.rnn.pack_padded_sequence(x.view(4, 3, 2), [3, 2, 2, 1], batch_first=True)
    return nn.utils.rnn.pad_packed_sequence(sequences, batch_first=True, padding_value=-1.0, total_length=4)


CALLS = {
    "amax": lambda x: with_specials(x).amax(1, keepdim=True),
    "min": lambda x: (tuple(with_specials(x).min(dim=0)), x.min(), torch.min(x, -x)),
    "argmax": lambda x: (with_specials(x).argmax(-1), with_specials(x).argmax()),
    "index_put": lambda x: [
        x.index_put((PLACES - 2,), x[0], accumulate=True),
        x.index_put((PLACES[:, None], -PLACES[:4]), x.t(), accumulate=True),
        x.index_put((PLACES[1:3],), x[:2]),
    ],
    "atan2": lambda x: torch.atan2(with_specials(x), with_specials(x).t().reshape(4, 6)),
    "avg_pool2d": lambda x: [F.avg_pool2d(x[None], k, 1, 1, divisor_override=5) for k in (2, (3, 2))],
    "__floordiv__": lambda x: ((x * 1e9).long() // (x.flip(0).sign() * 7).long(), (x * 9).int() // -2, x // 0.3),
    "div": lambda x: (torch.div((x * 99).long(), 7, rounding_mode="floor"), x / 3),
    "sum": lambda x: [(x * 99).int().sum(*each) for each in ((), (0,), ((0, -1), True))] + [x.sum(1)],
    "any": lambda x: (x.relu().any(1), (x > 1).any()),
    "index_add": lambda x: x.index_add(-1, PLACES, x.flip(0), alpha=2),
    "scatter_reduce": lambda x: [
        x.scatter_reduce(1, PLACES.expand(4, 6), x.flip(0), "mean", include_self=each) for each in (True, False)
    ],
    "interpolate": lambda x: [
        F.interpolate(x[None], size=17),
        F.interpolate(x[None, None], scale_factor=1.7, mode="nearest-exact"),
        F.interpolate(x[None], scale_factor=0.7, mode="linear"),
        F.interpolate(x[None, None], size=(5, 9), mode="bilinear", align_corners=True),
    ],
    "searchsorted": lambda x: [
        torch.searchsorted(x.round().sort().values, x.round(), side="right"),
        torch.searchsorted(x[0].sort().values, with_specials(x), out_int32=True),
    ],
    "bucketize": lambda x: torch.bucketize(x.round(), torch.arange(-1.0, 2), right=True),
    "sigmoid": lambda x: torch.sigmoid(x * 20),
    "log1p": lambda x: (torch.log1p(x * 1e-9), x.abs().log1p()),
    "expm1": lambda x: (torch.expm1(x * 1e-9), x.expm1()),
    "softplus": lambda x: F.softplus(x * 20, beta=2, threshold=5),
    "log_sigmoid": lambda x: F.logsigmoid(x * 20),
    "logaddexp": lambda x: torch.logaddexp(x * 200, (x.flip(0) * 200).masked_fill(x > 1, -math.inf)),
    "logsumexp": lambda x: (x * 200).logsumexp(1),
    "isinf": lambda x: with_specials(x * 1e5).half().isinf(),
    "scaled_dot_product_attention": lambda x: F.scaled_dot_product_attention(x, x, x, x[:, :4] > 0.8),
    "_pad_packed_sequence": packed,
}


class Calling(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x)


def test_every_replacement_is_tried_here():
    assert {decompositions.BY_FUNCTION[name] for name in CALLS} == set(decompositions.BY_FUNCTION.values())


@pytest.mark.parametrize("function", CALLS)
def test_the_written_source_computes_what_eager_does(function):
    replacement = decompositions.BY_FUNCTION[function].__name__
    rewrite = rewrites.Rewrite("", f"replace_calls(module, [{function!r}], {replacement})")
    names, calls = {"__name__": "workaround"}, []
    exec(rewrite.change(rewrites.EVERYWHERE).code, names)
    original = names[replacement]
    names[replacement] = lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs)
    rewritten = names["rewrite"](Calling(CALLS[function]))
    for seed in range(10):
        x = torch.randn(4, 6, generator=torch.Generator().manual_seed(seed))
        smallest = 1e-6 if function in ("interpolate", "avg_pool2d", "scatter_reduce", "index_add", "index_put") else 0
        torch.testing.assert_close(rewritten(x), CALLS[function](x), rtol=1e-5, atol=smallest, equal_nan=True)
    assert calls
