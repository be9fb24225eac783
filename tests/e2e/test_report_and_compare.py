"""Real runs, their page in Chromium, and ``compare`` on a change that eager and the export share."""

import contextlib
import math
import shutil

import pytest
from playwright.sync_api import sync_playwright

import system_tools
from torchparity.report import publish
from torchparity.results import gate
from torchparity.results.expectations import Expectation, Expectations
from torchparity.results.record import Case, Cause, Compilation, Performance, Stage, Status
from torchparity.results.store import Run

HOSTILE = "=1 </script><img src=x onerror=\"document.title='run'\"><a href='x'>a</a> <!-- | {{ 7 * 7 }}\n::error::x"
MODELS = """
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(8, 8)

        def forward(self, x):
            return torch.nn.functional.gelu(self.linear(x), approximate={approximate!r})

    def net():
        return Net(), (torch.randn(4, 8),)

    def steady():
        return torch.nn.Linear(8, 8), (torch.randn(4, 8),)

    def broken():
        print("only in the log")
        raise ValueError({hostile!r})
"""
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def runs(module_cli):
    """Between `old` and `new`, one model's GELU turns into its tanh approximation."""
    targets = ["models.py:steady", "models.py:net", "models.py:broken"]
    flags = ["--backend", "torchscript-onnx", "--performance", "--repeat", "2", "--jobs", "1", "--threads", "1"]
    finished = {}
    for out, approximate in (("old", "none"), ("new", "tanh")):
        module_cli.write("models.py", MODELS.format(approximate=approximate, hostile=HOSTILE))
        shutil.rmtree(module_cli.folder / "__pycache__", ignore_errors=True)
        actions = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": f"{out}.md"}
        finished[out] = module_cli("check", *targets, *flags, "--out", out, env=actions, code=1)
    return finished


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=system_tools.find("browser"), args=OFFLINE)


@pytest.fixture
def visit(browser):
    """Opens a page. Afterwards, it must have logged nothing and asked for nothing but itself."""

    @contextlib.contextmanager
    def visiting(path):
        page, noise, requests = browser.new_page(), [], []
        page.set_default_timeout(120_000)
        page.on("console", lambda message: noise.append(message.text))
        page.on("pageerror", lambda error: noise.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        yield page
        assert page.locator("img, main a").count() == 0
        assert page.title().startswith(("FAILED", "PASSED"))
        page.close()
        assert (noise, requests) == ([], [path.as_uri()])

    return visiting


def column(table, number=1):
    return table.locator(f"tbody td:nth-child({number})").all_text_contents()


def timed_undisturbed(cli, out):
    """Other tests run beside these, and a timing that they disturb gives no speed-up."""
    return {r["model"] for r in cli.results(out) if r["performance"] and not Performance(**r["performance"]).disturbed}


def test_a_run_ends_by_naming_its_report_and_tells_actions(module_cli, runs):
    lines = runs["new"].stdout.splitlines()
    assert lines[-1] == "report: new/report.html"
    (annotation,) = (line for line in runs["new"].output.splitlines() if line.lstrip().startswith("::"))
    assert annotation.startswith("::error title=check/models.py%3Abroken/")
    assert (module_cli.folder / "new.md").read_text() == (module_cli.folder / "new/summary.md").read_text()


@pytest.mark.needs("browser")
def test_sort_filter_and_open_a_failure(module_cli, runs, visit):
    with visit(module_cli.folder / "new/report.html") as page:
        assert page.locator("#verdict").inner_text() == "FAILED"
        assert page.locator("h2").first.inner_text() == "Needs attention"
        grid = page.locator("#results .table").last
        assert column(grid) == ["models.py:broken", "models.py:steady", "models.py:net"]
        for order in (["broken", "net", "steady"], ["steady", "net", "broken"]):
            grid.locator("th button").first.click()
            assert column(grid) == [f"models.py:{name}" for name in order]
        grid.locator("input").fill("NET")
        assert column(grid) == ["models.py:net"]
        grid.locator("input").fill("valueerror")
        assert column(grid) == ["models.py:broken"]
        grid.locator("input").fill("")
        grid.locator("select").select_option("pass")
        assert column(grid) == ["models.py:steady", "models.py:net"]
        grid.locator("select").select_option(label="not as expected")
        grid.locator("tbody button").click()
        opened = page.locator("dialog article").first
        assert " ".join(HOSTILE.split()) in opened.locator(".cause").inner_text()
        assert opened.locator("code").first.inner_text().startswith("torchparity check models.py:broken --backend")
        assert "only in the log" in opened.locator("pre").inner_text()
        assert (module_cli.folder / "new" / opened.locator("a").get_attribute("href")).is_file()
        page.keyboard.press("Escape")
        assert not page.locator("dialog").is_visible()
        assert page.locator("#speed-ups .scatterlayer .errorbar").count() == len(timed_undisturbed(module_cli, "new"))
        assert page.locator("#export-and-compile-time .barlayer .point").count() == 2
        assert "onnxruntime" in column(page.locator("#environment"))


@pytest.mark.needs("browser")
def test_compare_catches_arithmetic_that_eager_and_the_export_share(module_cli, runs, visit):
    for out in ("old", "new"):
        assert {r["status"] for r in module_cli.results(out) if r["model"] == "models.py:net"} == {"pass"}
    done = module_cli("compare", "old", "new", code=1)
    assert "FAILED: 1 moved; 6 case(s) compared, and the reference outputs of 2 model(s)" in done.stdout
    idle = len(timed_undisturbed(module_cli, "old") & timed_undisturbed(module_cli, "new"))
    for count, reason in ((idle, "too few samples"), (2 - idle, "timed on a busy machine")):
        assert (f"{count} of 2 timing(s) not judged, {reason}" in done.stdout) == (count > 0)
    with visit(module_cli.folder / "reports/compare/compare.html") as page:
        page.locator("#needs-attention tbody button").click()
        assert "models.py:net" in page.locator("dialog h3").inner_text()
        assert "eager's own output changed" in page.locator("dialog").inner_text()


def test_reading_results_imports_no_torch(module_cli, runs):
    for arguments, code in ((["report", "old"], 1), (["compare", "old", "old"], 0)):
        done = module_cli(*arguments, program=("-X", "importtime", "-m", "torchparity"), code=code)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "pydantic" in imported
        assert not imported & {"torch", "plotly", "onnxruntime"}


@pytest.mark.needs("browser")
def test_every_kind_of_result_is_drawn_and_any_name_stays_text(tmp_path, visit, monkeypatch):
    def result(status=Status.PASS, detail="", more=None, **axes):
        axes = {"experiment": "bench", "model": HOSTILE, "backend": HOSTILE} | axes
        return Case(**axes).result(status, Stage.RUN, detail, **more or {})

    def point(size):
        data = {"predicted_peak_bytes": size * 10**8, "memory_budget_bytes": 6 * 10**8, "largest_batch": 6}
        data |= {"measured_peak_bytes": size * 11**8, "throughput": 100 - (size - 2) ** 2} if size < 8 else {}
        status = Status.PASS if size < 8 else Status.PREDICTED
        return result(status, more={"data": data}, experiment="sweep", model="net", backend="eager", batch_size=size)

    def trained(model, losses):
        data = {"curves": {"eager": losses, HOSTILE: [2.0, math.nan, 1.0]}, "metrics": {"f1": 0.91234, "x": math.inf}}
        return result(more={"data": data}, experiment="finetune", model=model)

    timed = {"performance": Performance(threads=1, speedup=2, speedup_interval=(1, 3))}
    results = [result(more=timed | {"compilation": Compilation(seconds=1)}, scenario="performance")]
    results += [result(suite="operators", model=f"op{number}", backend="onnx") for number in range(120)]
    lacking = {"cause": Cause(kind="error", lacking="no acosh")}
    results += [
        result(
            Status.FAIL_TO_RUN, "unsupported: no acosh", more=lacking, suite="operators", model="acosh", backend="onnx"
        )
    ]
    results += [*map(point, (8, 1, 4, 2)), trained("first", [3, 2, 1]), trained("second", [9, 8, 7])]
    run = Run(tmp_path, None, None, results, warnings=[HOSTILE])
    known = Expectations([Expectation(Status.FAIL_TO_RUN, model="acosh", reason="never translated")])
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)

    def drawn(section):
        return page.locator(f"{section} .js-plotly-plot").evaluate_all("all => all.map(e => e.data.map(t => t.y))")

    with visit(publish.publish(run, gate.judge(run, known))) as page:
        assert page.locator("#verdict").inner_text() == "PASSED"
        assert page.locator(".warning").text_content() == HOSTILE
        assert HOSTILE in column(page.locator("#results .table").last)
        assert page.locator("#speed-ups .scatterlayer .errorbar").count() == 1
        assert page.locator("#speed-ups .legendtext").text_content().startswith("=1 </script><img src=x")
        totals, operators = page.locator("#operator-support .table").all()
        assert totals.locator("td").all_text_contents() == ["onnx", "121", "120", "1", "99%"]
        operators.get_by_text("Next").click()
        assert column(operators) == [f"op{number}" for number in range(50, 100)]
        operators.locator("select").select_option("unsupported")
        operators.locator("tbody button").click()
        assert "never translated" in page.locator("dialog").inner_text()
        page.keyboard.press("Escape")
        (predicted, measured), (throughput,) = drawn("#batch-sizes")
        assert (predicted, len(measured), throughput) == ([0.1, 0.2, 0.4, 0.8], 3, [99, 100, 96])
        assert page.locator("#batch-sizes td").all_text_contents() == ["net", "3 of 4", "0.6", "4", "6", "2", "100"]
        assert drawn("#training") == [[[3, 2, 1], [2, None, 1]]]
        page.locator("#training .charts select").select_option("second")
        assert drawn("#training")[0][0] == [9, 8, 7]
        assert "0.91234" in page.locator("#training table").inner_text()
