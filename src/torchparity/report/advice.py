"""What to do about a failure, for a reader who has only just met it."""

from torchparity.results.record import CauseKind, Result, Stage, Status

_ACCEPT = "If you accept it for now, record it with --expected FILE --update-expected."
_BY_STATUS = {
    Status.TIMEOUT: "Allow more time with --timeout, or check a smaller input.",
    Status.OOM: "Use a smaller input, fewer workers (--jobs 1), or a machine with more memory.",
    Status.MODEL_FAIL_TO_LOAD: "Make the target's function run by itself. The log has the traceback.",
    Status.EAGER_FAIL_TO_RUN: "The model fails in plain PyTorch. Correct the model, or the target's inputs.",
    Status.EAGER_TWO_RUNS_DIFFER: "Draw random numbers from torch's default generator, and keep state in buffers.",
}
_NOT_COMPILED = "Find the code that torch.compile cannot trace: repeat the case with TORCH_LOGS=graph_breaks set."
_MISSED = (
    "Run the explain command to find the layers that lose the most. "
    "For a quantised ONNX file, add --float-onnx FILE, and it finds the nodes to exclude."
)
_FIXED_SIZE = ("specialized it to be a constant", "tracing inferred a static shape")


def for_result(result: Result) -> str:
    """Nothing where the result's own detail says what to do."""
    cause = result.cause
    if result.status == Status.MODEL_FAIL_TO_LOAD and cause and cause.error_type == "ModuleNotFoundError":
        return (
            "Install that module where torchparity runs. With the files of `init`, add it to parity/requirements.txt."
        )
    if cause and cause.kind == CauseKind.MACHINE:
        return "The machine ended this case, not the model. Run it again with --resume."
    if cause and cause.kind in (CauseKind.NO_GRAPH, CauseKind.EAGER_FALLBACK):
        return _NOT_COMPILED
    if cause and cause.advice is not None:
        return cause.advice
    if result.status == Status.INCONCLUSIVE:
        return ""
    if result.status == Status.OOM and result.stage == Stage.PLAN:  # The weights alone are too large.
        return "Use a machine with more memory, or a back end that needs less. A smaller input does not help."
    if result.status in _BY_STATUS:
        return _BY_STATUS[result.status]
    if result.experiment == "fuzz" and result.stage != Stage.LOAD:
        return f"Report it to the back end's makers; a draft is beside the finding's file. {_ACCEPT}"
    if cause and any(words in cause.message for words in _FIXED_SIZE):
        return "The model's code allows only one size there. Make it work for any size, or take that dynamic axis away."
    if result.is_unsupported:
        return f"Write that step with other operators, or try another back end or opset. {_ACCEPT}"
    if not result.status.is_failure:
        return ""
    if not result.explain:
        return _ACCEPT
    if _misses_a_requirement(result):
        return f"{_MISSED} {_ACCEPT}"
    unless = "If the input is realistic, run" if result.accuracy and result.accuracy.saved_input else "Run"
    return f"{unless} the explain command to find the layer and line, and rewrite that step. {_ACCEPT}"


def _misses_a_requirement(result: Result) -> bool:
    quality = result.accuracy.quality if result.accuracy else None
    return quality is not None and any(False in metric.requirements.values() for metric in quality.metrics)
