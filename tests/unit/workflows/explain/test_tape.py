"""Recording a module as source, and cutting the recording."""

import torch
from torch import nn

from torchparity.models import loaded
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.target import Target
from torchparity.workflows.explain import parts, segments, tape


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True))

    def forward(self, x, *, index):
        left, right = self.layers(x).chunk(2, dim=1)
        y = torch.cat([2 - left, (-2) ** right.round()], 1).T.contiguous()
        column = y[..., 1]
        column.add_(5)
        y[1:, ::2] = y[:-1, ::2].clone() // 0.25
        y = y.masked_fill(y > 9, float("-inf")).to(torch.float64)
        return {"top": y.max(0).values, "rest": torch.mm(x, x.t())[index, None]}


def recorded(module, *args, **kwargs):
    setting = loaded.prepare(Built(Target(module, args, kwargs)), CaseOptions())
    part = parts.Part("model", module, [setting.example], setting)
    return part, tape.record(part, setting.example, {id(layer): path for path, layer in module.named_modules()})


def test_the_rest_of_a_tape_gives_the_models_outputs_from_any_cut(tmp_path):
    torch.manual_seed(0)
    model, x, index = Awkward(), torch.randn(3, 4), torch.tensor([2, 0])
    part, recording = recorded(model, x, index=index)
    cutter = segments.Segments(part, [recording], "tape")
    starts = [start for start in range(len(cutter.steps)) if cutter.can_start_at(start)]
    write = next(number for number, step in enumerate(cutter.steps) if step.operator == "aten.add_")
    assert write not in starts
    assert len(starts) > len(cutter.steps) / 2
    wanted = model(x, index=index)
    for start in starts:
        piece = cutter.program(range(start, len(cutter.steps))).load(part.setting, tmp_path)
        outputs = piece.module(*piece.inputs[0].clone().args)
        assert torch.equal(outputs[-1], wanted["rest"])
        assert len(outputs) == 1 or torch.equal(outputs[0], wanted["top"])


def test_a_step_knows_its_module_and_line():
    _, recording = recorded(Awkward(), torch.randn(3, 4), index=torch.tensor([0]))
    assert [step.module for step in recording.steps[:4]] == ["layers.0", "layers.1", "layers.2", ""]
    assert recording.steps[0].line == (__file__, Awkward.forward.__code__.co_firstlineno + 1)


def test_a_module_that_is_called_twice_is_two_parts_with_their_own_inputs():
    shared = nn.ReLU(inplace=True)
    model = nn.Sequential(shared, nn.Linear(2, 2), shared)
    part, _ = recorded(model, x := torch.tensor([[-1.0, 2.0]]))
    first, _, second = parts.children(part, {})
    assert (first.module, first.occurrence, second.module, second.occurrence) == (shared, 0, shared, 1)
    assert first.inputs[0].args[0].tolist() == [[-1.0, 2.0]]
    assert torch.equal(second.inputs[0].args[0], model[1](x.relu()))
