"""Layers with the options that exporters tend to get wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from torchparity.backends.registry import EXPORTERS

pytestmark = pytest.mark.parametrize("backend", EXPORTERS)

# Each entry builds a module or function, and its input shapes.
LAYERS = {
    "conv1d_dilated": lambda: (nn.Conv1d(4, 6, 3, dilation=2, padding=1), (2, 4, 17)),
    "conv2d_grouped_strided": lambda: (nn.Conv2d(6, 4, (3, 2), stride=(2, 1), groups=2), (2, 6, 9, 8)),
    "conv2d_same_even_kernel": lambda: (nn.Conv2d(3, 4, 4, padding="same"), (2, 3, 9, 9)),
    "conv2d_circular": lambda: (nn.Conv2d(3, 4, 3, padding=2, padding_mode="circular"), (2, 3, 7, 7)),
    "conv3d": lambda: (nn.Conv3d(2, 3, 2, bias=False), (1, 2, 4, 5, 6)),
    "conv_transpose2d": lambda: (nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), (2, 4, 5, 5)),
    "conv_batch_norm_relu": lambda: (nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()), (2, 3, 8, 8)),
    "max_pool_ceil": lambda: (nn.MaxPool2d(3, 2, 1, ceil_mode=True), (2, 3, 8, 9)),
    "max_pool_indices": lambda: (nn.MaxPool2d(2, return_indices=True), (2, 3, 6, 6)),
    "avg_pool_without_padding": lambda: (nn.AvgPool2d(3, 2, 1, count_include_pad=False), (2, 3, 7, 7)),
    "avg_pool_ceil": lambda: (nn.AvgPool2d(3, 2, 1, ceil_mode=True), (2, 3, 8, 8)),
    "adaptive_avg_pool_uneven": lambda: (nn.AdaptiveAvgPool2d(3), (2, 3, 7, 8)),
    "lp_pool": lambda: (nn.LPPool2d(2, 2), (2, 3, 6, 6)),
    "batch_norm1d": lambda: (nn.BatchNorm1d(5, eps=0.1), (4, 5)),
    "group_norm": lambda: (nn.GroupNorm(2, 6), (2, 6, 5, 5)),
    "instance_norm": lambda: (nn.InstanceNorm2d(3, affine=True), (2, 3, 5, 5)),
    "layer_norm_two_axes": lambda: (nn.LayerNorm((4, 6), eps=0.01), (2, 3, 4, 6)),
    "rms_norm": lambda: (nn.RMSNorm(8, eps=1e-3), (2, 5, 8)),
    "local_response_norm": lambda: (nn.LocalResponseNorm(3, alpha=0.5), (2, 6, 4, 4)),
    "rnn_relu": lambda: (nn.RNN(4, 5, nonlinearity="relu"), (6, 2, 4)),
    "gru_batch_first": lambda: (nn.GRU(4, 5, batch_first=True), (2, 6, 4)),
    "lstm_two_layers_both_ways": lambda: (nn.LSTM(4, 5, num_layers=2, bidirectional=True), (6, 2, 4)),
    "lstm_cell": lambda: (nn.LSTMCell(4, 5), (3, 4)),
    "multihead_attention": lambda: (nn.MultiheadAttention(8, 2), (5, 2, 8), (7, 2, 8), (7, 2, 8)),
    "encoder_layer": lambda: (nn.TransformerEncoderLayer(8, 2, 16, norm_first=True), (5, 2, 8)),
    "decoder_layer": lambda: (nn.TransformerDecoderLayer(8, 2, 16, activation="gelu"), (5, 2, 8), (7, 2, 8)),
    "causal_attention": lambda: (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        *[(2, 2, 5, 4)] * 3,
    ),
    "grouped_query_attention": lambda: (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, scale=0.3, enable_gqa=True),
        (2, 4, 5, 4),
        *[(2, 2, 5, 4)] * 2,
    ),
    "resize_nearest": lambda: (nn.Upsample(scale_factor=2), (1, 2, 4, 5)),
    "resize_bilinear_corners": lambda: (nn.Upsample((7, 9), mode="bilinear", align_corners=True), (1, 2, 4, 5)),
    "resize_bilinear_fraction": lambda: (nn.Upsample(scale_factor=1.5, mode="bilinear"), (1, 2, 5, 7)),
    "resize_bicubic": lambda: (nn.Upsample((8, 8), mode="bicubic"), (1, 2, 4, 5)),
    "resize_antialias": lambda: (lambda x: F.interpolate(x, (4, 4), mode="bilinear", antialias=True), (1, 2, 9, 11)),
    "pixel_unshuffle": lambda: (nn.PixelUnshuffle(2), (2, 2, 4, 6)),
    "unfold_fold": lambda: (nn.Sequential(nn.Unfold(2), nn.Fold((4, 5), 2)), (2, 3, 4, 5)),
    "prelu": lambda: (nn.PReLU(3), (2, 3, 4)),
    "bilinear": lambda: (nn.Bilinear(3, 4, 5), (2, 3), (2, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(parity, name, backend):
    model, *shapes = LAYERS[name]()
    parity(model, *map(randn, shapes), backend=backend)


def test_embedding(parity, backend):
    parity(nn.Embedding(20, 6, padding_idx=3), torch.randint(20, (2, 7)), backend=backend)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(parity, mode, backend):
    parity(nn.EmbeddingBag(20, 6, mode=mode), torch.randint(20, (9,)), torch.tensor([0, 2, 6]), backend=backend)


def test_attention_with_a_padding_mask(parity, backend):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask[:, None, None, :])

    mask = torch.arange(5) < torch.tensor([[5], [3]])
    parity(attend, *(randn(2, 2, 5, 4) for _ in range(3)), mask, backend=backend)


def test_attention_with_a_row_that_sees_nothing(parity, backend):
    mask = torch.ones(5, 5, dtype=torch.bool).tril(-1)
    parity(F.scaled_dot_product_attention, *(randn(2, 2, 5, 4) for _ in range(3)), mask, backend=backend)
