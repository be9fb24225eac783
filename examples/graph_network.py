"""Find where an export goes wrong. This model exports to ONNX without a warning, and then gives wrong answers.

torchparity check examples/graph_network.py:build --backend dynamo-onnx
torchparity explain examples/graph_network.py:build --backend dynamo-onnx
"""

import torch


class MeanPool(torch.nn.Module):
    """The mean of the nodes of each of two graphs."""

    def forward(self, nodes, graph):
        index = graph[:, None].expand_as(nodes)
        return nodes.new_zeros(2, 8).scatter_reduce(0, index, nodes, "mean", include_self=False)


class GraphNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = torch.nn.Linear(4, 8)
        self.pool = MeanPool()
        self.head = torch.nn.Linear(8, 3)

    def forward(self, nodes, graph):
        return self.head(self.pool(self.encoder(nodes).relu(), graph))


def build():
    return GraphNetwork(), (torch.randn(6, 4), torch.tensor([0, 0, 0, 1, 1, 1]))
