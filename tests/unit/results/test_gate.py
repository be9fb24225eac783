from dataclasses import replace

import pytest

from torchparity.results import gate, merge, store
from torchparity.results.expectations import Expectation, Expectations
from torchparity.results.plan import Environment, Plan
from torchparity.results.record import Case, Cause, Compilation, Stage, Status


def case(model="m", **axes):
    return Case(experiment="bench", suite="s", model=model, backend="b", **axes)


def result(model="m", status="pass", stage="compare", breaks=None, **axes):
    stats = None if breaks is None else Compilation(seconds=1, stats={"graph_breaks": breaks})
    return case(model, **axes).result(Status(status), Stage(stage), "why", compilation=stats)


def run(folder, results, models="ab", shard=None, torch="1"):
    plan = Plan(experiment="bench", cases=[case(model) for model in models], shard=shard)
    return store.Run(folder, plan, Environment(packages={"torch": torch}, machine={}), list(results))


def test_only_one_status_contains_pass():
    assert [status for status in Status if "pass" in status] == [Status.PASS]


def test_a_case_id_covers_every_axis():
    axes = {"scenario": "performance", "mode": "training", "dtype": "float16", "device": "cuda", "batch_size": 3}
    axes |= {"shapes": "dynamic", "variant": {"freezing": True}}
    assert len({case().case_id, *(case(**{name: value}).case_id for name, value in axes.items())}) == len(axes) + 1
    assert case(**axes).case_id == "s/m/b/performance/training/float16/cuda/batch=3/dynamic/freezing"


@pytest.mark.parametrize(
    ("got", "expected", "words"),
    [
        (result(), None, None),
        (result(status="inconclusive"), None, "inconclusive"),
        (result(status="crash", stage="run"), Expectation(Status.CRASH, stage=Stage.RUN), None),
        (result(status="crash", stage="export"), Expectation(Status.CRASH, stage=Stage.RUN), "expected crash at run"),
        (result(status="timeout"), Expectation(Status.CRASH), "expected crash"),
        (result(), Expectation(Status.CRASH), "unexpected pass"),
        (result(status="skipped"), Expectation(Status.PASS), "expected pass"),
        (result(breaks=3), Expectation(Status.PASS, graph_breaks=2), "3 graph break"),
        (result(breaks=1), Expectation(Status.PASS, graph_breaks=2), None),
    ],
)
def test_surprises(got, expected, words):
    message = gate.surprise(got, expected)
    assert message is None if words is None else words in message


@pytest.mark.parametrize(
    ("results", "words"),
    [
        ([result("a")], "missing"),
        ([result("a"), result("b"), result("b")], "doubled"),
        ([result("a"), result("b"), result("c")], "unplanned"),
        ([result("a", "skipped"), result("b", "skipped")], "every case was skipped"),
    ],
)
def test_an_incomplete_run_fails(results, words, tmp_path):
    (finding,) = gate.judge(run(tmp_path, results)).findings
    assert words in finding.message


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({}, None),
        ({"torch": "2"}, "torch 1 -> 2"),
        ({"models": "abc"}, "another plan"),
        ({"shard": (1, 2)}, "given 2 times"),
        ({"shard": (2, 3)}, "different splits"),
    ],
)
def test_merge_names_shards_that_do_not_belong_together(second, words, tmp_path):
    shards = [run(tmp_path, [result("a")], shard=(1, 2)), run(tmp_path, [result("b")], **{"shard": (2, 2)} | second)]
    findings = gate.judge(merge.merge(shards, tmp_path)).findings
    assert not findings if words is None else words in findings[0].message


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"results": [result("c")], "models": "c"}, None),
        ({"results": [result("c")], "models": "cd"}, "missing"),
        ({"results": [result("c")], "models": "c", "shard": (1, 2)}, "shard 2/2 is missing"),
        ({"results": [result("a")], "models": "a"}, "doubled"),
        ({"results": [result("c")], "models": "c", "torch": "2"}, "other packages"),
    ],
)
def test_a_join_takes_other_plans_and_holds_each_to_its_own(second, words, tmp_path):
    runs = [run(tmp_path, [result("a"), result("b")]), run(tmp_path, **second)]
    runs[1].plan = runs[1].plan.model_copy(update={"settings": {"search": "off"}})
    joined = merge.join(runs, tmp_path)
    messages = [finding.message for finding in gate.judge(joined).findings]
    assert len(joined.results) == 3
    assert [words in message for message in messages] == ([True] if words else [])


def test_merge_fails_for_shards_that_imported_other_code(tmp_path):
    results = [result(model).model_copy(update={"sources": {"net.py": model, "same.py": "x"}}) for model in "ab"]
    shards = [run(tmp_path, [each], shard=(index, 2)) for index, each in enumerate(results, 1)]
    assert merge.merge(shards, tmp_path).problems == ["net.py differs between the shards"]


def failure(**cause):
    status = Status.FAIL_ACCURACY if "differences" in cause else Status.FAIL_TO_RUN
    case = Case(experiment="check", model="m", backend="b")
    return case.result(status, Stage.RUN, cause=Cause(kind="error" if "message" in cause else "wrong_output", **cause))


SMALL, UNSUPPORTED = {"out.aux": "1e-04"}, {"error_type": "DispatchError", "message": "No function for aten::foo"}


@pytest.mark.parametrize(
    ("recorded", "now", "is_new"),
    [
        ({"differences": SMALL}, {"differences": {"out.aux": "1e-03"}}, False),
        ({"differences": SMALL}, {"differences": {"out.aux": "1e+00"}}, True),
        ({"differences": SMALL}, {"differences": SMALL | {"out.logits": "1e+00"}}, True),
        (UNSUPPORTED, UNSUPPORTED, False),
        (UNSUPPORTED, UNSUPPORTED | {"message": "No function for aten::bar"}, True),
        (UNSUPPORTED, {"error_type": "KeyError", "message": "'x'"}, True),
    ],
)
def test_a_known_failure_hides_no_new_one(recorded, now, is_new):
    row = Expectations().row_for(failure(**recorded), None)
    assert bool(gate.surprise(failure(**now), row)) == is_new
    assert gate.surprise(failure(**now), replace(row, signature="")) is None


def test_shards_may_differ_in_pythons_patch_release(tmp_path):
    def merged(python):
        plan = Plan(experiment="check", cases=[])
        versions = [Environment(packages={"python": version}, machine={}) for version in ("3.11.7", python)]
        return merge.merge([store.Run(tmp_path, plan, each, []) for each in versions], tmp_path)

    assert merged("3.11.9").warnings and not merged("3.11.9").problems
    assert merged("3.12.1").problems
