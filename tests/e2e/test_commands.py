"""`check`, `bench`, `merge` and the entry points of PyTorch's runner, as a user calls them."""

import csv
import shlex

import pytest

from torchparity.results.record import Performance

MODELS = """
import sys
import torch
from helper import SIZE

def good():
    return torch.nn.Sequential(torch.nn.Linear(SIZE, 4), torch.nn.Tanh()), (torch.randn(2, SIZE),)

def wrong():
    return torch.nn.AvgPool2d(2, divisor_override=1), (torch.randn(1, 2, 4, 4),)

def leaves():
    sys.exit(0)
"""
TARGETS = [f"my models/é.py:{name}" for name in ("good", "wrong", "leaves")]
CHECK = ["check", *TARGETS, "--backend", "torchscript-onnx", "--performance", "--repeat", "3", "--keep-exports"]


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def checked(module_cli):
    module_cli.write("my models/é.py", MODELS)
    module_cli.write("my models/helper.py", "SIZE = 8")
    return module_cli(*CHECK, "--out", "all", code=1)


def test_every_case_has_its_result(module_cli, checked):
    results = {(r["model"].partition(":")[2], r["scenario"]): r for r in module_cli.results("all")}
    assert {key: result["status"] for key, result in results.items()} == {
        (name, scenario): status
        for name, status in (("good", "pass"), ("wrong", "fail_accuracy"), ("leaves", "model_fail_to_load"))
        for scenario in ("accuracy", "performance")
    }
    timed = results["good", "performance"]["performance"]
    assert len(timed["eager_samples_ms"]) == len(timed["backend_samples_ms"]) == 3
    is_disturbed = Performance(**timed).disturbed  # Other tests run beside this one.
    if is_disturbed:
        assert timed["speedup"] is timed["speedup_interval"] is None
    else:
        assert timed["speedup_interval"][0] <= timed["speedup"] <= timed["speedup_interval"][1]
    assert results["wrong", "performance"]["performance"] is None
    assert (module_cli.folder / "all" / results["good", "accuracy"]["data"]["exports"] / "model.onnx").exists()
    (table,) = (module_cli.folder / "all").glob("*_performance.csv")
    assert [float(row["speedup"]) > 0 for row in rows(table)] == [not is_disturbed, False, False]


def test_a_check_that_compiles_nothing_does_not_import_the_compiler(module_cli, checked):
    """That takes longer than the check. A worker records each package that it imports, and dynamo imports sympy."""
    sources = {name for result in module_cli.results("all") for name in result["sources"]}
    assert "the package scipy" in sources and "the package sympy" not in sources


def test_the_printed_command_repeats_the_failure(module_cli, checked):
    failed = next(r for r in module_cli.results("all") if (r["status"], r["scenario"]) == ("fail_accuracy", "accuracy"))
    assert failed["repeat"] in checked.stdout and failed["explain"] in checked.stdout
    assert module_cli(*shlex.split(failed["repeat"])[1:], "--list", code=0).stdout == failed["case_id"] + "\n"


def test_known_failures_pass_once_recorded(module_cli, checked):
    update = ["merge", "all", "--out", "first", "--expected", "known.csv", "--update-expected"]
    assert "not recorded" in module_cli(*update, code=1).stdout
    assert "model_fail_to_load" not in (module_cli.folder / "known.csv").read_text()
    module_cli(*update, "--record-load-failures", code=0)
    assert "4 known to fail" in module_cli("merge", "first", "--out", "second", code=0).stdout
    known = module_cli.folder / "known.csv"
    known.write_text(known.read_text().replace(",pass,", ",crash,"))
    assert "unexpected pass" in module_cli("merge", "all", "--out", "third", "--expected", known, code=1).stdout


@pytest.mark.parametrize("name", ["é.py", "helper.py"])
def test_resume_refuses_a_changed_model(module_cli, checked, name):
    path = module_cli.folder / "my models" / name
    original = path.read_text()
    path.write_text(original + "\n# edited")
    try:
        assert f"{name} has changed" in module_cli(*CHECK, "--out", "all", "--resume", code=2).stderr
    finally:
        path.write_text(original)


def test_operator_shards_merge_and_a_missing_one_fails(cli):
    bench = ["bench", "--suite", "operators", "-k", "^(abs|argmax|permute|searchsorted|floor_divide)$"]
    for index in (1, 2):
        cli(*bench, "--backend", "torchscript-onnx", "--shard", f"{index}/2", "--out", f"s{index}")
    cli("merge", "s1", "s2", "--out", "merged", "--expected", "known.csv", "--update-expected", code=0)
    details = {result["model"]: result["detail"] for result in cli.results("merged")}
    assert details["abs"] == ""
    assert details["argmax"].startswith("only on 0-d or empty tensors; sample 1 ")
    assert "the rest are right; sample 1 (float32[1, 2, 3, 4], (0, -2, -1, 1))" in details["permute"]
    assert details["searchsorted"].startswith("unsupported: ")
    assert details["floor_divide"].startswith("sample ")
    alone = cli("merge", "s1", "--out", "half", "--expected", "known.csv", code=1).stdout
    assert "shard 2/2 is missing" in alone and cli.results("s2")[0]["case_id"] in alone


@pytest.mark.nightly
def test_training_is_timed_and_exporters_are_skipped(cli):
    bench = "bench --suite torchbench --model squeezenet1_1 --reduced --training --performance -n 2 --channels-last"
    bench += " --search off"
    cli(*bench.split(), "--backend", "aot_eager", "--backend", "torchscript-onnx", "--inductor-log", "log", code=0)
    results = cli.results("reports/bench")
    assert [(r["backend"], r["status"]) for r in results] == [("torchscript-onnx", "skipped")] * 2 + [
        ("aot_eager", "pass")
    ] * 2
    table = cli.folder / "log/torchbench/float32/aot_eager_torchbench_float32_training_cpu_performance.csv"
    assert int(rows(table)[0]["unique_graphs"]) == 1 and table.with_suffix(".log").exists()


def test_a_model_that_cannot_fit_is_never_built(cli):
    cli.write(
        "small.py",
        "from torchparity.runner import machine\nmachine.free_memory = lambda: 2**32\nimport torchparity.__main__",
    )
    cli("check", "hf:GPTJForCausalLM", "--backend", "torchscript-onnx", program=["small.py"], code=1)
    (result,) = cli.results("reports/check")
    assert (result["status"], result["stage"]) == ("OOM", "plan")


@pytest.mark.nightly
def test_parallel_entry_points_add_up_in_one_file(cli, repository):
    script = [repository / "benchmarks/dynamo/torchbench.py"]
    flags = "--accuracy --float32 -dcpu -n5 --no-skip --dashboard --inference --torchscript-onnx --batch-size 1"
    flags += " --ci --timing --explain --print-compilation-time --no-translation-validation --disable-cudagraphs"
    flags += " --cold-start-latency --exclude-exact resnet18 -k ^resnet18$ -k no_such_model"
    flags += " --batch-size-file sizes.txt"
    cli.write("sizes.txt", "# sizes\nsqueezenet1_1, 2\n")
    flags += " -k dcgan -k squeezenet -k shufflenet --output=out/x.csv"
    flags += " --output-directory=. --total-partitions 2 --partition-id"
    processes = [cli.start(*flags.split(), index, program=script) for index in (0, 1)]
    assert [(process.communicate()[1], process.returncode)[1] for process in processes] == [0, 0]
    table = rows(cli.folder / "out/x.csv")
    assert sorted((row["name"], row["batch_size"], row["accuracy"]) for row in table) == [
        ("dcgan", "1", "skipped"),
        ("shufflenet_v2_x1_0", "1", "pass"),
        ("squeezenet1_1", "2", "pass"),
    ]
    assert not (cli.folder / "out/x.log").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--accuracy --inference --cosine", "--cosine is not supported"),
        ("--accuracy --inference --only lcnet_05", "Did you mean 'lcnet_050'"),
        ("--accuracy --inference --total-partitions 2 --partition-id 2", "counts from 0"),
        ("--accuracy --inference --amp", "INDUCTOR_AMP_DT"),
        ("--inference", "--accuracy --performance is required"),
    ],
)
def test_entry_points_refuse_what_they_cannot_do(cli, repository, flags, words):
    script = [repository / "benchmarks/dynamo/timm_models.py"]
    assert words in cli(*flags.split(), program=script, env={"INDUCTOR_AMP_DT": "half"}, code=2).stderr


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("chek", "check"),
        ("bench --quick --repeet 3", "--repeat"),
        ("bench --suite timm_model", "'timm_models'"),
        ("bench --suite timm_models -k lcnet_05O", "'lcnet_050'"),
        ("bench --suite timm_models --model lcnet_05", "'lcnet_050'"),
        ("bench --suite timm_models -k (", "not a regular expression"),
        ("bench --suite timm_models -x .", "selection is empty"),
        ("bench --quick --dtype float3", "'float32'"),
        ("bench --quick --freezing", "--freezing applies"),
        ("bench --quick --expected none.csv", "cannot read none.csv"),
        ("bench --quick --device cpu --device cuda", "one kind of device"),
        ("bench --suite operators --model abs --reduced", "do not apply"),
        ("check torchvision:alexnet --backend torchscript_onnx", "'torchscript-onnx'"),
        ("check torchvision:alexnet --onnx none.onnx", "unknown ONNX file"),
        ("check torchvision:alexnet --tolerance 0.1", "--tolerance-reason"),
        ("check", "torchparity init"),
        ("merge nowhere", "not a folder"),
    ],
)
def test_bad_usage_is_exit_2_with_the_nearest_name(cli_here, tmp_path, command, words):
    assert words in cli_here(*command.split(), code=2).stderr
    assert not list(tmp_path.rglob("results.jsonl"))


@pytest.mark.parametrize("command", ["--help", "bench --quick --list", "bench --suite operators --tier nightly --list"])
def test_help_and_lists_never_import_torch(cli, command):
    imports = cli(*command.split(), program=["-X", "importtime", "-m", "torchparity"], code=0).stderr
    assert "torchparity.cli" in imports and " torch\n" not in imports


def test_the_quick_bench_is_eight_cases(cli_here):
    assert len(set(cli_here("bench", "--quick", "--list", code=0).stdout.split())) == 8


@pytest.mark.parametrize("encoding", ["ascii", "ascii:surrogateescape"], ids=["strict", "the C locale's"])
def test_a_terminal_that_takes_only_ascii_gets_escapes(cli, encoding):
    cli.write("modèle.py", "def build(): ...")
    listed = cli("check", "modèle.py:build", "--list", env={"PYTHONIOENCODING": encoding}, code=0)
    assert listed.stdout.startswith(r"check/mod\xe8le.py:build/")


@pytest.mark.nightly
def test_a_saved_bert_gets_the_token_types_that_its_file_takes(cli):
    import torch
    import transformers

    class Shipped(torch.nn.Module):
        def __init__(self, model, reads_types):
            super().__init__()
            self.model, self.reads_types = model, reads_types

        def forward(self, ids, mask, types):
            return self.model(ids, mask, types * self.reads_types).last_hidden_state

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(max_position_embeddings=16, **sizes)).eval()
    model.save_pretrained(cli.folder / "bert")
    example = tuple(torch.ones(1, 16, dtype=torch.long).tril(11) for _ in range(3))
    names = {"input_names": ["input_ids", "attention_mask", "token_type_ids"], "output_names": ["last_hidden_state"]}
    config = '[tool.torchparity.targets.bert]\ntarget = "hf:bert"\nbackends = ["right", "deaf"]\n'
    for name, reads_types in (("right", 1), ("deaf", 0)):
        torch.onnx.export(Shipped(model, reads_types).eval(), example, cli.folder / f"{name}.onnx", **names)
        config += f'[tool.torchparity.backends.{name}]\nbase = "onnx-file"\nfile = "{name}.onnx"\n'
    cli.write("pyproject.toml", config)
    cli("check", "--out", "out", code=1)
    assert {r["backend"]: r["status"] for r in cli.results("out")} == {"right": "pass", "deaf": "fail_accuracy"}
    (cli.folder / "right.onnx.data").write_bytes((cli.folder / "right.onnx.data").read_bytes()[::-1])
    assert "right.onnx.data has changed" in cli("check", "--out", "out", "--resume", code=2).stderr


def test_the_command_and_the_api_agree_on_a_float16_file_with_a_tolerance(cli):
    source = """
        import torch
        from torchparity import Target, Tolerance, assert_parity

        def build():
            torch.manual_seed(0)
            return Target(torch.nn.Linear(8, 8), (torch.randn(4, 8),), tolerance=Tolerance(0.01, "half precision"))

        if __name__ == "__main__":
            torch.onnx.export(build().module.half(), build().args[0].half(), "half.onnx", dynamo=False)
            assert_parity(build(), backend="shipped")
    """
    cli.write("half.py", source)
    cli.write("pyproject.toml", '[tool.torchparity.backends.shipped]\nbase = "onnx-file"\nfile = "half.onnx"')
    cli.write("half.onnx", "")
    cli(program=["half.py"], code=0)
    cli("check", "half.py:build", "--backend", "shipped", code=0)


@pytest.mark.parametrize("command", ["check", "report", "merge"])
def test_a_usage_error_cannot_start_a_workflow_command(cli, command):
    error = cli(command, "x\n::error::y.py:build", env={"GITHUB_ACTIONS": "true"}, code=2).stderr
    assert not any(line.lstrip().startswith("::") for line in error.splitlines())


def test_a_sweep_that_can_check_nothing_fails(cli):
    sweep = "sweep --model squeezenet --batch-size 1 --backend torchscript-onnx --mode train"
    assert "nothing was checked" in cli(*sweep.split(), code=1).stdout


def test_what_a_pass_left_unchecked_is_shown_everywhere_and_fails_when_strict(cli):
    cli.write(
        "m.py",
        """
        import torch

        class Net(torch.nn.Module):
            def forward(self, x):
                return {"good": x.sin(), "lost": x * float("nan")}

        def build():
            return Net(), (torch.randn(8),)
        """,
    )
    check, words = ["check", "m.py:build", "--backend", "torchscript-onnx", "--out", "out"], "has no finite value"
    assert words in cli(*check, code=0).stdout
    assert all(words in (cli.folder / "out" / name).read_text() for name in ("summary.md", "junit.xml"))
    cli(*check, "--strict", code=1)
    assert cli.results("out")[0]["status"] == "inconclusive"


def test_a_generated_input_is_saved_and_repeats_the_failure(cli, repository):
    target = f"{repository}/tests/faults/hidden/long_input_branch.py:build"
    cli("check", target, "--backend", "torchscript-onnx", "--out", "out", code=1)
    (first,) = cli.results("out")
    assert "torchparity generated this input" in first["detail"] and "narrow the Axis" in first["detail"]
    assert f"--input {first['accuracy']['saved_input']}" in first["explain"]
    cli(*shlex.split(first["repeat"])[1:], "--out", "again", code=1)
    assert cli.results("again")[0]["detail"] == first["detail"].replace("out/inputs", "again/inputs")
