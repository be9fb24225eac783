from contextlib import closing

from torchparity.runner.forkserver import ForkServer
from torchparity.runner.isolated import Isolated

WORK = """
import torch

def warm_up():
    torch.ones(2**20).clone()

def on_two_threads(channel):
    torch.set_num_threads(2)
    return float(torch.ones(2**20).clone().sum())
"""


def test_a_worker_can_use_threads_after_a_warm_up_that_would_have_started_them(tmp_path, monkeypatch):
    (tmp_path / "threaded_work.py").write_text(WORK)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    import threaded_work

    with closing(Isolated(ForkServer(["threaded_work:warm_up"]), timeout=60)) as child:
        assert child.call(threaded_work.on_two_threads) == 2**20
