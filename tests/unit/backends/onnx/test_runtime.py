import torch
from torch import nn, randn

from torchparity.backends import registry


def test_bfloat16_goes_through_without_numpy(check):
    assert (
        check(lambda x: (x.t(), x.float() > 0), randn(3, 4), backend="torchscript-onnx", dtype="bfloat16").status
        == "pass"
    )


def test_a_provider_that_leaves_the_whole_graph_to_the_cpu_is_no_pass(check):
    # The one other provider in the CPU wheel. It has no kernel for any ordinary operator.
    spec = registry.create(base="torchscript-onnx", providers=["AzureExecutionProvider", "CPUExecutionProvider"])
    outcome = check(nn.Linear(4, 4), randn(3, 4), backend=spec)
    assert (outcome.status, outcome.stage) == ("fail_to_run", "session")
    assert "AzureExecutionProvider takes no node" in outcome.detail


def test_an_empty_complex_output_is_read_back(check):
    outcome = check(lambda x, y: (torch.complex(x, x), y.sin()), randn(0, 3), randn(4), backend="dynamo-onnx")
    assert outcome.status == "pass", outcome.detail
