"""What a model of sentence-transformers does after its encoder is a part of what is judged."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

from torchparity.backends import registry
from torchparity.common.errors import UsageError
from torchparity.models import loading
from torchparity.models.case_options import CaseOptions

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "sat"]
REQUIRED = CaseOptions(require=("cosine>=0.99",))


@pytest.fixture
def bert(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=32, max_position_embeddings=8, **sizes))
    model.save_pretrained(tmp_path)
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}).save_pretrained(tmp_path)
    return model.eval()


def with_dense(folder, kind="Dense"):
    """Saves mean pooling and a dense layer beside the encoder."""
    linear, kinds = nn.Linear(8, 4), ["Transformer", "Pooling", kind]
    modules = [{"path": each, "type": f"sentence_transformers.models.{each}"} for each in kinds]
    (folder / "modules.json").write_text(json.dumps(modules))
    for name, config in {"Pooling": {"pooling_mode_mean_tokens": True}, kind: {}}.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(linear.state_dict(prefix="linear."), folder / kind / "model.safetensors")
    return linear


def test_a_dense_layer_is_applied(bert, tmp_path):
    linear, tokens = with_dense(tmp_path), torch.randn(2, 4, 8)
    found = loading.load(f"hf:{tmp_path}", REQUIRED).target.postprocess({"last_hidden_state": tokens}, {})
    torch.testing.assert_close(found["sentence_embedding"], linear(tokens.mean(1)).tanh())


def test_an_unknown_module_is_refused_where_a_requirement_needs_it(bert, tmp_path):
    with_dense(tmp_path, kind="Whitening")
    with pytest.raises(UsageError, match=r"module Whitening of .* cannot be applied"):
        loading.load(f"hf:{tmp_path}", REQUIRED)
    assert loading.load(f"hf:{tmp_path}", CaseOptions(data="texts.txt")).target.postprocess is None


@pytest.mark.parametrize(("fault", "status"), [(None, "pass"), ("padding counts", "fail_accuracy")])
def test_the_embedding_that_a_file_makes_itself_is_compared(check, bert, tmp_path, fault, status):
    class Shipped(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert, self.linear = bert, with_dense(tmp_path)

        def forward(self, ids, mask):
            tokens = self.bert(input_ids=ids, attention_mask=mask).last_hidden_state
            weights = (torch.ones_like(mask) if fault else mask)[..., None]
            return tokens, self.linear((tokens * weights).sum(1) / weights.sum(1)).tanh()

    names = {"input_names": ["input_ids", "attention_mask"], "output_names": ["token_embeddings", "sentence_embedding"]}
    example = torch.randint(32, (1, 8)), torch.tensor([[1] * 6 + [0] * 2])
    torch.onnx.export(Shipped().eval(), example, tmp_path / "model.onnx", dynamo=False, **names)
    file = registry.create("onnx-file", file=str(tmp_path / "model.onnx"))
    built = loading.load(f"hf:{tmp_path}", CaseOptions(wanted_outputs=frozenset(file.output_names())))
    outcome = check(built.target, backend=file)
    assert outcome.status == status, outcome.detail
    assert outcome.accuracy.failed_output == ("out.sentence_embedding" if fault else None)


@pytest.mark.nightly
@pytest.mark.parametrize("is_safe", [True, False])
def test_the_embedding_is_the_one_that_the_library_gives(bert, tmp_path, is_safe):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    steps = [
        modules.Transformer(str(tmp_path)),
        modules.Pooling(8, pooling_mode=["weightedmean", "cls", "max", "lasttoken"]),
        modules.Dense(32, 6, use_residual=True),
        modules.Normalize(),
        modules.Dropout(),
        modules.Dense(6, 5, bias=False, activation_function=nn.GELU()),
        modules.LayerNorm(5),
    ]
    encoder, texts = SentenceTransformer(modules=steps, device="cpu"), ["a cat sat", "cat"]
    encoder.save(str(tmp_path / "saved"), safe_serialization=is_safe, create_model_card=False)
    target = loading.load(f"hf:{tmp_path / 'saved'}", REQUIRED).target
    inputs = encoder.tokenizer(texts, padding=True, return_tensors="pt")
    found = target.postprocess(bert(**inputs), inputs)["sentence_embedding"]
    torch.testing.assert_close(found, encoder.encode(texts, convert_to_tensor=True))
