"""What torchparity does to save time changes no result."""

MODELS = """
import torch, torchvision

class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)

def roi_align():
    function = lambda x, boxes: torchvision.ops.roi_align(x, boxes, 2, sampling_ratio=2)
    return Call(function), (torch.randn(1, 2, 8, 8), torch.tensor([[0, 1.0, 1, 6, 5]]))

def nms():
    boxes = torch.tensor([[0.0, 0, 4, 4], [1, 1, 4, 4], [5, 5, 7, 9]])
    return Call(lambda boxes, scores: torchvision.ops.nms(boxes, scores, 0.3)), (boxes, torch.tensor([0.3, 0.9, 0.5]))

def wrong():
    return torch.nn.AvgPool2d(2, divisor_override=1), (torch.randn(1, 2, 4, 4),)

def unsupported():
    return Call(torch.special.airy_ai), (torch.randn(4),)
"""
NAMES = ("roi_align", "nms", "wrong", "unsupported")
# In one process that has had no warm-up, and with a reference for each back end
PLAIN = f"""
import m
from torchparity import assert_parity

for name in {NAMES}:
    for backend in ("dynamo-onnx", "torchscript-onnx"):
        try:
            assert_parity(*getattr(m, name)(), backend=backend, search="off")
            print("status", name, backend, "pass")
        except AssertionError as error:
            print("status", name, backend, str(error).splitlines()[1].split()[1])
"""


def test_the_warm_fork_server_and_the_shared_reference_agree_with_plain_calls(cli):
    cli.write("m.py", MODELS)
    cli.write("plain.py", PLAIN)
    plain = cli.start(program=["plain.py"])
    backends = ["--backend=dynamo-onnx", "--backend=torchscript-onnx"]
    cli("check", *(f"m.py:{name}" for name in NAMES), *backends, "--search", "off", "--out", "out", code=1)
    ours = {f"status {r['model'].partition(':')[2]} {r['backend']} {r['status']}" for r in cli.results("out")}
    assert ours == {line for line in plain.communicate()[0].splitlines() if line.startswith("status")}
    assert not {"status nms dynamo-onnx fail_to_run", "status roi_align dynamo-onnx fail_to_run"} & ours
