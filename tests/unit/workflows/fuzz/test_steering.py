from torchparity.check.outcome import Outcome
from torchparity.results.record import Stage, Status
from torchparity.workflows.fuzz.knowledge import Knowledge
from torchparity.workflows.fuzz.programs import generator
from torchparity.workflows.fuzz.steering import Origin, Steering


def test_only_a_program_that_reached_something_new_is_varied(tmp_path):
    batch = {Origin(number): generator.generate(0, number) for number in range(8)}
    chosen = next(position for position, program in enumerate(batch.values()) if position and not program.tests_guards)
    Knowledge(tmp_path / "shared").note_reached({"lowering: add of float32"})
    (known := Knowledge(tmp_path / "shared")).refresh()
    reached = {"p0_v0 = p0_x0 + 1": {"lowering: add of float32"}, f"p{chosen}_x0.neg_()": {"pattern: addmm"}}
    steering = Steering(known, seed=0)
    steering.note(batch, Outcome(Status.PASS, Stage.COMPARE, reached=reached))
    variations = steering.variations(list(batch.values()))
    assert list(variations) == [Origin(chosen, 1), Origin(chosen, 2)]
    assert batch[Origin(chosen)] not in variations.values()
    assert steering.reached == known.reached == {"lowering: add of float32", "pattern: addmm"}
