"""``torchparity sweep`` as a user runs it: killed, resumed, added to and merged."""

import csv
import time

MODEL = """
    import os, pathlib, time, torch

    class Net(torch.nn.Linear):
        def forward(self, x):
            is_real = type(x) is torch.Tensor
            if is_real and len(x) == 4:
                os.abort()
            while is_real and len(x) == 8 and pathlib.Path("hold").exists():
                pathlib.Path("holding").touch()
                time.sleep(0.05)
            return super().forward(x)

    def build():
        return Net(8, 8), (torch.randn(2, 8),)
"""
FLAGS = ("sweep", "--model", "net.py:build", "--out", "out", "--jobs", 1, "--threads", 1, "--repeat", 1)


def rows(cli, out="out"):
    with (cli.folder / out / "sweep.csv").open(newline="") as file:
        return [(row["mode"], int(row["batch_size"]), row["status"]) for row in csv.DictReader(file)]


def test_killed_resumed_and_added_to_it_has_every_row_once(cli):
    cli.write("net.py", MODEL)
    hold = cli.write("hold", "")
    first = (*FLAGS, "--mode", "eval", "-b", 1, "-b", 2, "-b", 4, "-b", 8, "-b", 16)
    with cli.start(*first) as process:
        while process.poll() is None and not (cli.folder / "holding").exists():
            time.sleep(0.05)
        process.kill()
    before = cli.results("out")
    assert [result["status"] for result in before] == ["pass", "pass", "crash"]
    hold.unlink()

    cli(*first, "--resume", code=1)
    expected = [("inference", batch, "crash" if batch == 4 else "pass") for batch in (1, 2, 4, 8, 16)]
    assert rows(cli) == expected
    assert cli.results("out")[:3] == before

    finished = cli(*FLAGS, "-b", 2, "--append-log", code=1)
    assert rows(cli) == [*expected, ("training", 2, "pass")]
    assert "fastest batch" in finished.stdout

    cli("merge", "out", "--out", "merged", code=1)
    assert rows(cli, "merged") == rows(cli)


def test_a_model_that_its_library_lacks_is_refused_with_its_line(cli):
    cli.write("grid.csv", "alexnet,eval,1\n# next\ntorchvision:resnet19,eval,1\n")
    finished = cli("sweep", "--grid", "grid.csv", "--out", "out", code=2)
    assert "grid.csv, line 3" in finished.stderr and "Did you mean" in finished.stderr
    assert not (cli.folder / "out" / "results.jsonl").exists()


def test_listing_does_not_import_torch(cli):
    finished = cli("sweep", "--list", program=("-X", "importtime", "-m", "torchparity"), code=0)
    assert len(finished.stdout.splitlines()) == 440
    assert "torch" not in {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
