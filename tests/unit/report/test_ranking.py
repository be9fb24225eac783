from torchparity.report.cases import Entry
from torchparity.report.document import text_of
from torchparity.report.sections.ranking import ranking
from torchparity.results.record import Accuracy, Case, Performance, Stage, Status


def entry(backend, status, error=0.5, speedup=None, scenario="accuracy"):
    accuracy = Accuracy(reference="float64", inputs=[], outputs=1, worst_error=error)
    timed = Performance(threads=1, speedup=speedup) if speedup else None
    case = Case(experiment="check", model="net", backend=backend, scenario=scenario)
    result = case.result(Status(status), Stage.COMPARE, accuracy=accuracy, performance=timed)
    return Entry(0, result, result, "good", "", status)


def test_the_fastest_right_candidate_comes_first_and_a_wrong_one_has_no_rank():
    entries = [
        entry("candidate=cheats", "pass"),
        entry("candidate=cheats", "fail_accuracy", speedup=9, scenario="performance"),
        entry("candidate=far", "pass", 0.9),
        entry("candidate=far", "skipped", scenario="performance"),
        entry("candidate=near", "pass", 0.1),
        entry("candidate=slow", "pass", speedup=0.5, scenario="performance"),
        entry("inductor", "pass", speedup=2, scenario="performance"),
    ]
    rows = [[text_of(cell) for cell in row[:2]] for row in ranking(entries).tables[0].rows]
    assert rows == [["1", "inductor"], ["2", "slow"], ["3", "near"], ["4", "far"], ["", "cheats"]]


def test_a_run_without_candidates_has_no_ranking():
    assert not ranking([entry("inductor", "pass"), entry("export", "pass")])
