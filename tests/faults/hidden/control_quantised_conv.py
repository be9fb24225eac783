"""Control: a convolution with fake-quantised input, weights and output, as quantisation-aware training leaves it."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv2d(3, 8, 3, padding=1)

        def forward(self, x):
            quantise = torch.fake_quantize_per_tensor_affine
            weight = quantise(self.conv.weight, 0.004, 0, -128, 127)
            y = torch.nn.functional.conv2d(quantise(x, 0.03, 128, 0, 255), weight, self.conv.bias, padding=1)
            return quantise(y, 0.02, 128, 0, 255)

    return Model().eval(), (torch.randn(2, 3, 16, 16),)
