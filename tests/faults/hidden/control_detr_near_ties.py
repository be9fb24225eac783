"""Control: a detector's post-processing, which takes the best query and class pairs by sigmoid score, with
their boxes."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, logits, boxes):
            scores, places = logits.sigmoid().flatten(1).topk(10, dim=1)
            queries = places // logits.shape[2]
            return scores, places % logits.shape[2], boxes.gather(1, queries[..., None].expand(-1, -1, 4))

    return Model().eval(), (torch.randn(2, 30, 5) * 2, torch.rand(2, 30, 4))
