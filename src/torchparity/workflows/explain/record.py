"""What ``explain`` found: the contents of ``explain.json``."""

from pathlib import Path
from typing import Literal

from pydantic import Field
from rich import filesize

from torchparity.backends.diagnosis import FaultStage
from torchparity.common.files import write_text
from torchparity.results.record import Record, Status

FILE = "explain.json"
SCRIPT, DATA, GRAPH = "reproducer.py", "reproducer.pt", "reproducer.onnx"
FLOAT_FILE = "float_onnx"  # among the settings of the task: the file that a quantised one was made from
EXCLUSIONS = "nodes_to_exclude.json"
WORKAROUND, REPAIRED = "workaround.py", "repaired.onnx"
REPAIRED_FOLDER = "repaired"  # in its place, for a model of several files
EXPORTED = "exported"  # the folder of an export that was repaired
TEST, TEST_DATA, EXAMPLE_DATA = "workaround_test.py", "workaround_test.pt", "workaround_example.pt"
FILES = (
    FILE,
    SCRIPT,
    DATA,
    GRAPH,
    EXCLUSIONS,
    WORKAROUND,
    REPAIRED,
    TEST,
    TEST_DATA,
    EXAMPLE_DATA,
    REPAIRED_FOLDER,
    EXPORTED,
)


class LayerError(Record):
    """What one layer of an existing file adds itself, given the file's own input to it."""

    module: str
    module_class: str
    error: float  # as a share of the norm of its output
    explained: float | None = None  # the error that rounding to its bit width would give
    bits: int | None = None
    is_suspect: bool = False  # Its error is far above that.
    nodes: list[str] = []  # its quantised nodes, under their names in the float file
    float_bytes: int = 0  # by which the file grows if they are left unquantised
    effect: float = 0.0  # what its error alone does to the model's outputs, as a share of their norm


class Cost(Record):
    """Of a call on the example, and of the export. Each pair is without the workaround, if that ran, and with it."""

    milliseconds: tuple[float | None, float] | None = None
    file_bytes: tuple[int | None, int] | None = None

    def in_words(self) -> str:
        """For the terminal and for the workaround's file.

        Example:
            >>> Cost(milliseconds=(1.0, 1.25), file_bytes=(None, 23_000_000)).in_words()
            'A call takes 1.25 ms, and took 1 ms without it. The export has 23.0 MB.'
        """
        sentences = []
        if self.milliseconds:
            before, after = (each and f"{float(f'{each:.3g}'):g} ms" for each in self.milliseconds)
            sentences.append(f"A call takes {after}" + (f", and took {before} without it." if before else "."))
        if self.file_bytes:
            before, after = (each and filesize.decimal(each) for each in self.file_bytes)
            sentences.append(f"The export has {after}" + (f", and had {before}." if before else "."))
        return " ".join(sentences)


class Workaround(Record):
    """It has passed the whole check against the original model."""

    summary: str
    usage: list[str]  # the lines that the user adds to their own export or compilation
    file: str  # workaround.py
    command: str = ""  # the check that passes with it
    backend: str | None = None  # for that check, if it is another one
    repaired_file: str | None = None  # for that check, in place of an existing file
    cost: Cost = Cost()
    test: str | None = None  # The file runs this script, which has been seen to pass without torchparity.


class Explanation(Record):
    schema_version: int = Field(default=1, alias="schema")
    case_id: str
    status: Status | None = None  # of the whole model, as `check` gives it
    detail: str = ""
    complete: bool = False  # False when the search was cut short; the rest is then what was known so far
    stage: FaultStage | None = None
    stage_evidence: str = ""
    direction: Literal["forward", "backward"] | None = None
    module: str | None = None  # "" is the model itself
    module_class: str | None = None
    candidate_module: str | None = None  # the layer of a candidate that stands for it, with its class
    only_in_whole: bool = False  # The fault needs parts of `module` together: none of them shows it alone.
    operator: str | None = None
    source: str | None = None  # file:line
    source_text: str = ""
    onnx_operators: list[str] = []
    part_detail: str = ""  # how the smallest failing part fails
    reproducer: str | None = None
    reproducer_needs: list[str] = []  # packages beyond torch and the runtime
    step: int | None = None  # of a generated sequence
    layers: list[LayerError] = []  # of a quantised file, the largest error first
    nodes_to_exclude: list[str] = []
    optimization: str | None = None  # the pass, rule, decomposition or lowering without which the fault goes away
    confirmed: bool | None = None  # With the blamed part alone put right, the whole model passes. None: not shown.
    workaround: Workaround | None = None
    tried: list[str] = []  # the workarounds that did not pass, each with the reason
    advice: str = ""  # a remedy that could not be checked
    notes: list[str] = []
    versions: dict[str, str] = {}

    def noted(self, note: str) -> "Explanation":
        return self.model_copy(update={"notes": [*self.notes, note]}) if note and note not in self.notes else self

    def write(self, folder: Path) -> None:
        write_text(folder / FILE, self.model_dump_json(indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Explanation":
        return cls.model_validate_json((folder / FILE).read_bytes())
