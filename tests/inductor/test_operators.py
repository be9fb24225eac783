"""Forward and backward for each family of operators. A family is one graph, since compiling is the cost."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

# Each entry is a function and its input shapes. Sizes such as 19 leave a tail after the vectorised loop.
# None is linear, so that its gradients depend on the input.
FAMILIES = {
    "arithmetic": (lambda x, y: (x + y, x * y - 2, x / (y.abs() + 1), x**3, torch.lerp(x, y, 0.3)), (5, 19), (19,)),
    "transcendental": (lambda x: (x.sin(), x.tanh(), x.erf(), (x / 9).exp(), x.abs().log1p(), x.atan()), (5, 19)),
    "activations": (
        lambda x: (F.gelu(x), F.silu(x), F.elu(x), F.softplus(x), F.hardswish(x), F.leaky_relu(x)),
        (5, 19),
    ),
    "selection": (lambda x, y: (torch.where(x > y, x, y * 2), x.clamp(-0.5, 0.7), x.maximum(y)), (5, 19), (5, 19)),
    "sums": (lambda x: (x.sum(0), x.mean((1, 2)), x.var(2), x.logsumexp(1), x.norm(dim=2)), (3, 7, 19)),
    "extrema": (lambda x: (x.amax(2), x.min(1).values, x.argmax(0), x.topk(3).values), (3, 7, 19)),
    "scans_and_sorting": (lambda x: (x.cumsum(1), x.logcumsumexp(0), x.sort(1).values), (5, 19)),
    "softmax": (lambda x: (x.softmax(1), x.log_softmax(0)), (5, 19)),
    "matrix_products": (lambda a, b, c: (a @ b, torch.addmm(c, a[0], b), a @ a.mT), (2, 5, 19), (19, 7), (7,)),
    "views": (lambda x: (x.permute(2, 0, 1).reshape(19, -1) ** 2, x[:, 1::2].flip(0), x.roll(2, 2)), (3, 7, 19)),
    "joining": (lambda x, y: (torch.cat([x, y * y], 1), torch.stack(x.split(2, 0)), F.pad(y, (2, 1))), (4, 19), (4, 3)),
    "pooling": (lambda x: (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 3)), (2, 3, 9, 10)),
    "resizing": (
        lambda x: (F.interpolate(x * x, scale_factor=2), F.interpolate(x, (7, 9), mode="bilinear")),
        (2, 3, 5, 6),
    ),
    "losses": (lambda x, y: (F.mse_loss(x, y), F.smooth_l1_loss(x, y), F.cosine_similarity(x, y)), (5, 19), (5, 19)),
}

LAYERS = {
    "perceptron": lambda: (nn.Sequential(nn.Linear(19, 16), nn.GELU(), nn.Linear(16, 3)), (5, 19)),
    "conv_batch_norm": lambda: (nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()), (4, 3, 9, 9)),
    "depthwise_and_transposed": lambda: (
        nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.SiLU(), nn.ConvTranspose2d(4, 2, 2, 2)),
        (2, 4, 7, 7),
    ),
    "layer_norms": lambda: (nn.Sequential(nn.LayerNorm(19), nn.Tanh(), nn.RMSNorm(19, eps=1e-5)), (3, 5, 19)),
    "group_norm": lambda: (nn.GroupNorm(2, 6), (2, 6, 5, 5)),
    "lstm_cell": lambda: (nn.LSTMCell(7, 19), (3, 7)),
    "encoder_layer": lambda: (nn.TransformerEncoderLayer(16, 2, 24, dropout=0), (5, 2, 16)),
    "dropout": lambda: (nn.Sequential(nn.Linear(19, 19), nn.Dropout(0.3)), (5, 19)),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_family(parity, name):
    function, *shapes = FAMILIES[name]
    outcome = parity(function, *map(randn, shapes), training=True)
    assert outcome.accuracy.gradient_sensitivity < 1e-3


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", LAYERS)
def test_layer(parity, name, training):
    model, shape = LAYERS[name]()
    parity(model, randn(shape), training=training)


def test_indexing_with_repeats(parity):
    def model(x, i):
        return x[i], x.gather(0, i[:, None].expand(-1, 19)), torch.zeros_like(x).index_add(0, i, x)

    parity(model, randn(5, 19), torch.tensor([3, 0, 3, 1, 3]), training=True)


def test_embedding_and_cross_entropy(parity):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(11, 11, padding_idx=2)

        def forward(self, ids, labels):
            return {"loss": F.cross_entropy(self.table(ids), labels, ignore_index=0, label_smoothing=0.1)}

    parity(Model(), torch.randint(11, (19,)), torch.randint(11, (19,)), training=True)


def test_integers_and_booleans(parity):
    def model(a, b):
        return a // b, a % b, (a > b).cumsum(1), a & b, a.float().div(b).long()

    parity(model, torch.randint(-50, 50, (5, 19)), torch.randint(1, 9, (5, 19)) * torch.tensor([1, -1] * 9 + [1]))


def test_nan_and_infinity_propagate(parity):
    x = randn(5, 19)
    x[0, 3], x[1, 18], x[2, 0] = float("nan"), float("inf"), float("-inf")
    parity(lambda x: (x.amax(1), x.relu(), x.clamp(-1, 1), x.softmax(1), x.nan_to_num()), x)
