"""Self-attention over a padded batch, through the fused operator and a boolean key mask."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = torch.nn.Linear(8, 24)

        def forward(self, x, mask):
            q, k, v = self.qkv(x).reshape(3, 6, 3, 2, 4).permute(2, 0, 3, 1, 4)
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask[:, None, None, :])

    mask = torch.arange(6) < torch.tensor([[6], [4], [3]])
    return Model().eval(), (torch.randn(3, 6, 8), mask)
