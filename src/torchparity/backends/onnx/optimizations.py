"""Which optimization of ONNX Runtime or of the dynamo exporter brings a fault in, and how to turn off that one."""

import inspect
from collections.abc import Sequence

from torchparity.backends.diagnosis import Optimization, Rerunner, fewest_that_cure
from torchparity.backends.onnx import optimizer_without
from torchparity.backends.workaround import Change

_DISABLED = "optimization.disable_specified_optimizers"
# ONNX Runtime has no call that lists them. It ignores a name that it does not know.
_RUNTIME = """
    EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout ExpandElimination CastElimination
    CastChainElimination PreShapeNodeElimination NoopElimination DivMulFusion FuseReluClip GemmSumFusion
    GemmTransposeFusion NotWhereFusion ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion
    MatMul_BatchNormalization_Fusion LabelEncoderFusion ClipQuantRewrite ReluQuantRewrite DoubleQDQPairsRemover
    ConstantSharing CommonSubexpressionElimination ConstantFolding MatMulAddFusion ReshapeFusion
    SliceConcatToSpaceToDepthFusion GeluFusionL1 LayerNormFusionL1 QDQPropagationTransformer WeightBiasQuantization
    WhereDummyDq TransposeOptimizer TransposeOptimizer_CPUExecutionProvider QDQS8ToU8Transformer
    QDQSelectorActionTransformer GemmActivationFusion MatMulIntegerToFloatFusion DynamicQuantizeMatMulFusion
    ConvActivationFusion GeluFusionL2 LayerNormFusionL2 SimplifiedLayerNormFusion AttentionFusion EmbedLayerNormFusion
    GatherSliceToSplitFusion GatherToSliceFusion MatmulTransposeFusion BiasGeluFusion GroupQueryAttentionFusion
    SkipLayerNormFusion BiasSkipLayerNormFusion FastGeluFusion QuickGeluFusion SwiGluFusion GeluApproximation
    BiasSoftmaxFusion BiasDropoutFusion MatMulScaleFusion MatMulActivationFusion MatMulNBitsFusion
    GroupQueryAttentionPreNormFusion QDQFinalCleanupTransformer NchwcTransformer NhwcTransformer
    ConvAddActivationFusion FuseFp16InitializerToFp32NodeTransformer
""".split()  # noqa: SIM905
_SESSION = 'session = onnxruntime.InferenceSession("model.onnx", options)'


def _disabling(names: Sequence[str], already: str) -> Change:
    value = ";".join(filter(None, [already, *names]))
    usage = ["options = onnxruntime.SessionOptions()", f'options.add_session_config_entry("{_DISABLED}", "{value}")']
    summary = f"turn off ONNX Runtime's {' and '.join(names)}"
    return Change(summary, [*usage, _SESSION], {"session_options": {_DISABLED: value}})


def of_the_runtime(session_options: dict[str, str | int | bool], rerun: Rerunner) -> Optimization:
    already = str(session_options.get(_DISABLED, ""))
    names = fewest_that_cure(_RUNTIME, lambda some: rerun(f"without {some}", _disabling(some, already)).is_right)
    if names:
        return Optimization(" and ".join(names), _disabling(names, already))
    level = "options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL"
    usage = ["options = onnxruntime.SessionOptions()", level, _SESSION]
    settings = {"session_options": {"graph_optimization_level": "ORT_DISABLE_ALL"}}
    return Optimization(None, Change("turn off ONNX Runtime's graph optimizations", usage, settings, is_broad=True))


def unoptimized(switch: str) -> Change:
    usage = [f'torch.onnx.export(model, args, "model.onnx", {switch}=False)']
    return Change(f"export with {switch}=False", usage, {"export_options": {switch: False}})


def _optimizing_without(names: Sequence[str]) -> Change:
    repair = f"def repair(path):\n    optimize_without(path, {list(names)})"
    code = inspect.getsource(optimizer_without).partition("\n\n")[2]
    usage = ["import workaround", *unoptimized("optimize").usage, 'workaround.repair("model.onnx")']
    summary = f"optimize the exported file without {' and '.join(names)}"
    return Change(summary, usage, unoptimized("optimize").settings, f"{code}\n\n{repair}")


def of_the_dynamo_exporter(rerun: Rerunner) -> Optimization:
    def cures(some: Sequence[str]) -> bool:
        return rerun(f"without {some}", _optimizing_without(some)).is_right

    names = fewest_that_cure([*optimizer_without.rules_by_name(), optimizer_without.FOLDING], cures)
    if names and not cures([]):  # The exporter's optimizer has further passes, which that function leaves out.
        return Optimization(" and ".join(names), _optimizing_without(names))
    return Optimization(None, unoptimized("optimize"))
