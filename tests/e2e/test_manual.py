"""The manual's quick commands, its examples and its links, and the examples of ``--help``."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
import typer.main

import manual
from torchparity import assert_parity
from torchparity.cli import help as help_pages
from torchparity.cli.main import app

PAGES = [*manual.ROOT.glob("*.md"), *manual.ROOT.glob("docs/*.md"), manual.ROOT / "examples/README.md"]
SLOW_PAGES = ("README.md", "docs/candidates.md", "docs/explain.md", "docs/generation.md")
COMMANDS = typer.main.get_command(app).commands


@pytest.mark.needs("g++")
@pytest.mark.parametrize(
    "page",
    [
        *(page for page in manual.TASK_PAGES if page not in SLOW_PAGES),
        *(pytest.param(page, marks=pytest.mark.nightly) for page in SLOW_PAGES),
    ],
)
def test_a_page_shows_what_its_commands_print(page, tmp_path):
    manual.follow(manual.ROOT / page, tmp_path, Path(sys.executable).parent)


def test_a_page_that_shows_something_else_is_caught(tmp_path):
    (page := tmp_path / "page.md").write_text("```console\n$ echo FAILED: 1 of 3\nFAILED: 2 of 3\n```")
    with pytest.raises(AssertionError, match="2 of 3"):
        manual.follow(page, tmp_path, tmp_path)


def test_the_example_with_dynamic_axes_passes(cli):
    cli("check", f"{manual.ROOT}/examples/classifier.py:build_dynamic", "--backend", "torchscript-onnx", code=0)
    assert 128 in cli.results("reports/check")[0]["accuracy"]["dynamic_axes"]["sequence"]


@pytest.mark.nightly
def test_the_example_of_a_running_program_prints_the_axes_that_the_manual_shows(cli):
    shown = re.findall(r"dynamic_axes=\[Axis\('.*", (manual.ROOT / "docs/own-models.md").read_text())
    finished = cli("check", f"{manual.ROOT}/examples/sampler.py:build", "--backend", "torchscript-onnx", code=0)
    assert shown[0] in finished.stdout


def test_the_shortest_back_end_of_the_manual_works():
    names = {"torch": torch}
    exec(re.findall(r"```python\n(.*?)```", (manual.ROOT / "docs/back-ends.md").read_text(), re.DOTALL)[0], names)
    assert_parity(torch.nn.Linear(3, 2), (torch.randn(2, 3),), backend=names["Backend"]())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_every_command_that_is_shown_has_real_flags():
    texts = [path.read_text() for path in (*PAGES, *manual.ROOT.glob("examples/*.py"))]
    shown = [
        line for text in texts for line in re.findall(r"^(?:\$ | *)torchparity ([a-z]+ .*?)(?: +#.*| \\)?$", text, re.M)
    ]
    shown = [line for line in shown if line.split()[0] in COMMANDS]
    shown += [line for examples in help_pages.EXAMPLES.values() for line in examples.values()]
    assert len(shown) > 50
    for name, *words in map(shlex.split, shown):
        flags = {flag for parameter in COMMANDS[name].params for flag in parameter.opts}
        assert {word for word in words if re.match(r"--?[a-z]", word)} <= flags, words


def test_help_lists_every_command_and_flag(cli_here):
    assert {name for group in help_pages.COMMANDS.values() for name in group} == set(COMMANDS)
    for name, command in COMMANDS.items():
        text = cli_here(name, "--help", code=0).stdout
        assert f"\n  torchparity {name}" in text
        listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.M)
        flags = [flag for each in command.params for flag in each.opts if flag.startswith("--")]
        assert sorted(listed) == sorted(flags)
        if name == "check":
            assert listed[:6] == ["--backend", "--onnx", "--generate", "--data", "--require", "--performance"]
