"""A stored pass never outlives the model that earned it."""

import pytest

MODEL = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        import late
        return super().forward(x) * late.GAIN

def build():
    model = Net(4, 4)
    model.load_state_dict(torch.load("w.pt"))
    return model, (torch.randn(2, 4),)

def other():
    return build()
"""
BACKEND = """
class Backend:
    def prepare(self, request):
        import assistant
        return assistant.serve(request.module)
"""
FOLDER = "my-packages"  # A name that looks like that of installed code
CHECK = ["check", f"{FOLDER}/m.py:build", f"{FOLDER}/m.py:other", "--backend", f"{FOLDER}/mine.py:Backend"]


def save_weights(cli, seed):
    import torch

    torch.manual_seed(seed)
    torch.save(torch.nn.Linear(4, 4).state_dict(), cli.folder / "w.pt")


@pytest.fixture(scope="module")
def project(module_cli):
    files = {"m": MODEL, "mine": BACKEND, "late": "GAIN = 2", "assistant": "def serve(module):\n    return module"}
    for name, text in files.items():
        module_cli.write(f"{FOLDER}/{name}.py", text)
    save_weights(module_cli, 0)
    for index in (1, 2):
        module_cli(*CHECK, "--shard", f"{index}/2", "--out", f"s{index}", code=0)
    return module_cli


@pytest.mark.parametrize("name", ["late.py", "assistant.py"])
def test_resume_refuses_after_a_change_to_any_module_that_ran(project, name):
    path = project.folder / FOLDER / name
    original = path.read_text()
    path.write_text(original + "\nEDITED = True")
    try:
        assert f"{name} has changed" in project(*CHECK, "--shard", "1/2", "--out", "s1", "--resume", code=2).stderr
    finally:
        path.write_text(original)


def test_new_weights_are_refused_by_resume_and_by_merge(project):
    project(*CHECK, "--shard", "1/2", "--out", "s1", "--resume", code=0)
    project("merge", "s1", "s2", "--out", "merged", code=0)
    save_weights(project, 1)
    assert "w.pt has changed" in project(*CHECK, "--shard", "1/2", "--out", "s1", "--resume", code=2).stderr
    # This is the recipe for Slurm, run again after the model has changed.
    assert "s1 is out of date" in project("merge", "s1", "s2", "--out", "merged", code=1).stdout
    project(*CHECK, "--shard", "1/2", "--out", "s1", code=0)
    assert "w.pt differs between the shards" in project("merge", "s1", "s2", "--out", "merged", code=1).stdout
