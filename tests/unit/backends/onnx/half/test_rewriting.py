import numpy as np
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import onnx
from torchparity.backends.onnx.half.rewriting import Rewritten, switch

HEAD = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1, "local" : 1]> '
STEPS = ["Add({0}, {1})", "Mul({0}, {1})", "Sub({0}, {1})", "Div({0}, {1})", "Neg({0})", "Max({0}, {1})"]


def run(text, *, switches=False, **feeds):
    rewritten = Rewritten(onnx.parser.parse_model(HEAD + text), switches=switches)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session = onnxruntime.InferenceSession(rewritten.model.SerializeToString(), options)
    feeds |= {switch(number): np.array(False) for number in range(len(rewritten.sites) * switches)}
    return rewritten.sites, *session.run(None, feeds)


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_give_the_very_bits_of_the_reference_evaluator(kind, seed):
    random = np.random.default_rng(seed)
    lines = [
        f"v{number} = " + random.choice(STEPS).format(f"v{number - 1}", f"v{random.integers(number)}")
        for number in range(1, 9)
    ]
    text = f"graph ({kind}[64] v0) => ({kind}[64] v8) {{ {' '.join(lines)} }}"
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind.upper()))
    x = (random.standard_normal(64) * 10 ** random.uniform(-3, 3, 64)).astype(dtype)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(onnx.parser.parse_model(HEAD + text)).run(None, {"v0": x})
    _, got, _ = run(text, v0=x.astype(np.float32))
    comparable = ~np.isnan(expected.astype(np.float32))
    assert np.array_equal(got[comparable], expected.astype(np.float32)[comparable])


BRANCHES = """graph (float16[1] x, bool flag) => (float16[1] y) {
    z = If (flag) <
        then_branch = squared () => (float16[1] a) { a = Mul(x, x) },
        else_branch = doubled () => (float16[1] b) { b = Add(x, x) }>
    y = Div(z, x)
}"""


@pytest.mark.parametrize(
    ("flag", "switches", "answer", "peaks"),
    [(True, False, np.inf, [160_000, 0, np.inf]), (False, False, 2, [0, 800, 2]), (True, True, 400, [160_000, 0, 400])],
)
def test_branches_are_rounded_and_measured(flag, switches, answer, peaks):
    sites, got, measured = run(BRANCHES, switches=switches, x=np.float32([400]), flag=np.array(flag))
    assert [site.operator for site in sites] == ["Mul", "Add", "Div"]
    assert (got.tolist(), measured.tolist()) == ([answer], peaks)


@pytest.mark.parametrize(
    "body",
    [
        "a = com.microsoft.FastGelu(x) b = Mul(a, a) y = Div(b, x) }",
        """b = local.Square(x) y = Div(b, x) }
        <domain: "local", opset_import: ["" : 21]> Square (p) => (q) { q = Mul(p, p) }""",
        """s = SequenceConstruct(x) i = Constant <value = int64 {0}> ()
        a = SequenceAt(s, i) b = Mul(a, a) y = Div(b, x) }""",
        """n = Constant <value = int64 {1}> ()
        b = Loop (n, , x) <body = step (int64 i, bool c, float16[1] p) => (bool d, float16[1] q) {
            d = Identity(c) q = Mul(p, p) }>
        y = Div(b, x) }""",
    ],
    ids=["fused operator", "function", "sequence", "loop"],
)  # fmt: skip
def test_an_overflow_shows_where_no_type_is_declared(body):
    _, got, _ = run("graph (float16[1] x) => (float16[1] y) { " + body, x=np.float32([400]))
    assert got.tolist() == [np.inf]


def test_a_part_that_is_kept_in_float32_is_not_rounded():
    text = """graph (float16[1] x) => (float16[1] y) {
        a = Cast <to = 1> (x) b = Mul(a, a) c = Div(b, a) y = Cast <to = 10> (c)
    }"""
    sites, got, _ = run(text, x=np.float32([400]))
    assert ([site.operator for site in sites], got.tolist()) == (["Cast"], [400])


def test_an_attention_mask_does_not_count_as_a_large_value():
    text = "graph (float16[2] x, float16[2] mask) => (float16[2] y) { a = Add(x, mask) y = Softmax(a) }"
    _, _, peaks = run(text, x=np.float32([3, 1]), mask=np.float32([0, -65504]))
    assert peaks.tolist() == [3, 1]
