"""Sentence vector from a stock encoder, with padded positions masked out before pooling."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = torch.nn.TransformerEncoder(layer, 1)

    def forward(self, tokens, padding):
        out = self.encoder(tokens, src_key_padding_mask=padding).masked_fill(padding[..., None], 0)
        return out.sum(1) / (~padding).sum(1, keepdim=True)


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(2, 6, 8), torch.zeros(2, 6, dtype=torch.bool))
