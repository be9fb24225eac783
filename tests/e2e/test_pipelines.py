"""Modules that are checked inside the pipelines of real libraries, with small models made here."""

import pytest

pytestmark = pytest.mark.nightly

BERT = """
    import transformers
    from torchparity import Target

    WORDS = "the a cat dog sat ran on mat far away home".split()
    TEXTS = [" ".join(WORDS[:count]) for count in range(1, 12)]

    def saved_bert():
        vocab = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
        sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
        config = transformers.BertConfig(vocab_size=len(vocab), **sizes)
        transformers.BertTokenizer(vocab=vocab).save_pretrained("bert")
        transformers.BertForSequenceClassification(config).save_pretrained("bert")
        return "bert"
"""
ENCODE = """
    from sentence_transformers import SentenceTransformer

    def build():
        encoder = SentenceTransformer(saved_bert(), device="cpu")
        return Target.from_calls({module}, lambda: encoder.encode(TEXTS, batch_size=4))
"""
CLASSIFY = """
    def build():
        classify = transformers.pipeline("text-classification", saved_bert(), device="cpu")
        return Target.from_calls(classify.model, lambda: classify(TEXTS, batch_size=4))
"""
SAMPLE = """
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
    from torchparity import Target

    def small_unet():
        blocks = dict(down_block_types=["DownBlock2D", "AttnDownBlock2D"])
        blocks |= dict(up_block_types=["AttnUpBlock2D", "UpBlock2D"])
        return UNet2DModel(sample_size=8, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, **blocks)

    def build():
        pipeline = DDIMPipeline(small_unet(), DDIMScheduler())
        return Target.from_calls(pipeline.unet, lambda: [pipeline(n, num_inference_steps=10) for n in (1, 3)])
"""
# Each is right on the example, and wrong on some other call of the program.
WRONG = """
    class IgnoresPadding:
        def prepare(self, request):
            example = request.args[0] if request.args else request.kwargs

            def call(*args, **kwargs):
                features = args[0] if args else kwargs
                if len(features["attention_mask"]) != len(example["attention_mask"]):
                    features["attention_mask"] = features["attention_mask"] * 0 + 1
                return request.module(*args, **kwargs)
            return call

    class FreezesTheStep:
        def prepare(self, request):
            return lambda sample, timestep: request.module(sample, request.args[1])
"""


def checked(cli, source, wrong):
    """The record of a real export, which must pass where a wrong back end fails."""
    cli.write("model.py", source)
    cli.write("wrong.py", WRONG)
    finished = cli("check", "model.py:build", "--backend", "dynamo-onnx", "--backend", f"wrong.py:{wrong}", code=1)
    results = {result["backend"]: result for result in cli.results("reports/check")}
    assert results["dynamo-onnx"]["status"] == "pass", finished.output
    failed = results[f"wrong.py:{wrong}"]
    assert failed["status"] == "fail_accuracy" and failed["accuracy"]["failed_input"].startswith("input ")
    assert "dynamic_axes=[Axis('batch', {" in finished.stdout
    return results["dynamo-onnx"]["accuracy"]


def ranges(accuracy):
    return [(min(sizes), max(sizes)) for sizes in accuracy["dynamic_axes"].values()]


@pytest.mark.parametrize("module", ["encoder", "encoder[0].auto_model"])
def test_the_module_inside_encode_of_sentence_transformers(cli, module):
    assert ranges(checked(cli, BERT + ENCODE.format(module=module), "IgnoresPadding")) == [(3, 4), (5, 13)]


def test_the_model_inside_a_pipeline_of_transformers(cli):
    assert ranges(checked(cli, BERT + CLASSIFY, "IgnoresPadding")) == [(3, 4), (6, 13)]


def test_a_unet_inside_its_sampling_loop(cli):
    accuracy = checked(cli, SAMPLE, "FreezesTheStep")
    assert ranges(accuracy) == [(1, 3)] and accuracy["notes"][0].startswith("recorded 20 calls")
