import copy
import functools
import inspect

import pytest
import torch
from torch import nn

from torchparity.workflows.explain.workarounds import rewrites


@pytest.mark.parametrize(
    "statement",
    ["replace_calls(module, ['linear'], on_copies)", "leave_uncompiled(module)", "zero_padding(module)"],
)
@pytest.mark.parametrize("has_own_forward", [False, True])
def test_a_rewritten_model_keeps_its_signature_and_its_copy_has_its_own_weights(statement, has_own_forward):
    names = {"__name__": "workaround"}
    exec(rewrites.Rewrite("", statement).change(rewrites.EVERYWHERE).code, names)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    plain, x = copy.deepcopy(model), torch.randn(1, 3, 4)
    if has_own_forward:
        model.forward = functools.partial(model.forward)
    names["rewrite"](model)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    if not has_own_forward:
        model = copy.deepcopy(model)
    nn.init.ones_(plain.layers[0].norm2.bias)
    model.load_state_dict(plain.state_dict())
    torch.testing.assert_close(model(x), plain(x))
