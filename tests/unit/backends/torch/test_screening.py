import pytest
import torch
from torch._inductor.codecache import CppPythonBindingsCodeCache

from torchparity import Target
from torchparity.backends import registry
from torchparity.check import pipeline
from torchparity.check.workspace import Workspace
from torchparity.models.case_options import CaseOptions

pytestmark = [pytest.mark.needs("g++"), pytest.mark.nightly]


class Model(torch.nn.Module):
    def forward(self, x, weight):
        first = x.relu()
        product = first @ weight + x
        return product.amax(1)


def check(backend, tmp_path):
    example, other = ((torch.randn(3, 19), torch.randn(19, 19)) for _ in range(2))
    target = Target(Model(), example, more_inputs=[other], probes=False)
    return pipeline.run_check(target, backend, CaseOptions(), Workspace(tmp_path))


def test_the_kernels_of_a_graph_are_one_file_and_each_line_says_what_it_reached(tmp_path):
    files = len(CppPythonBindingsCodeCache.cache)
    outcome = check(registry.create("inductor").for_screening(), tmp_path)
    assert outcome.status == "pass" and len(CppPythonBindingsCodeCache.cache) == files + 1
    assert "pattern: addmm" in outcome.reached["product = first @ weight + x"]
    assert "lowering: relu of float32" in outcome.reached["first = x.relu()"]
    assert any(entry.startswith("loop: max") for entry in outcome.reached["return product.amax(1)"])


def test_a_fault_in_a_kernel_shows_in_screening_and_not_in_the_graph(tmp_path):
    backend = registry.create("inductor", options={"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})
    assert check(backend.for_screening(), tmp_path).status == "fail_accuracy"
    in_graph = check(backend.without_code(), tmp_path)
    assert in_graph.status == "pass" and set().union(*in_graph.reached.values()) == {"pattern: addmm"}


def test_an_error_of_the_c_compiler_is_named_in_screening_and_not_reached_without_building(tmp_path):
    backend = registry.create("inductor", options={"cpp.inject_relu_bug_TESTING_ONLY": "compile_error"})
    assert "C++ error: " in check(backend.for_screening(), tmp_path).detail
    assert "is not built" in check(backend.without_building(), tmp_path).detail
