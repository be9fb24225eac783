"""What GitHub Actions shows by itself: the step's summary, and annotations."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchparity.report import terminal
from torchparity.report.document import Document, shorten
from torchparity.report.formats import markdown

MOST_ANNOTATIONS = 10  # of each level, that a step shows
_CONTROL = re.compile(r"[\x00-\x09\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def announce(document: Document) -> None:
    """Does nothing outside Actions."""
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            _append_summary(Path(summary), document)
        except OSError as error:  # The verdict matters more than its summary.
            terminal.say(f"cannot write the step summary to {summary}: {error.strerror}", "yellow", errors=True)
    if os.environ.get("GITHUB_ACTIONS") == "true":
        for line in annotations(document):
            print(line, flush=True)


def _append_summary(path: Path, document: Document) -> None:
    """Earlier commands of the step count towards the limit, and later ones are left half of the rest."""
    with path.open("ab") as file:
        room = (markdown.SUMMARY_LIMIT - file.tell()) // 2
        gap = "\n" if file.tell() else ""
        if text := markdown.render(document, room - len(gap)):
            file.write((gap + text).encode(errors="backslashreplace"))


def annotations(document: Document) -> Iterator[str]:
    errors = [(a.subject, a.message + (f"\nrepeat: {a.command}" if a.command else "")) for a in document.alerts]
    yield from _level("error", errors, document.title)
    yield from _level("warning", [(document.title, warning) for warning in document.warnings], document.title)


def _level(level: str, notes: Sequence[tuple[str, str]], title: str) -> Iterator[str]:
    if len(notes) > MOST_ANNOTATIONS:
        shown = MOST_ANNOTATIONS - 1
        notes = [*notes[:shown], (title, f"{len(notes) - shown:,} more are in the report")]
    for subject, message in notes:
        heading = _data(shorten(subject, 250)).replace(":", "%3A").replace(",", "%2C")
        # The log shows an annotation's message without its title.
        text = message if subject == title else f"{subject}: {message}"
        yield f"::{level} title={heading}::{_data(shorten(text, 4000))}"


def _data(text: str) -> str:
    text = _CONTROL.sub(" ", text).replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
    return text.replace("##[", "##\u200b[")
