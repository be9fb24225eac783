"""An LSTM over packed sequences, unpacked with -1 at the padded steps. In the example all sequences are full length."""

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(4, 5, batch_first=True)

        def forward(self, x, lengths):
            out, _ = self.lstm(pack_padded_sequence(x, lengths, batch_first=True))
            return pad_packed_sequence(out, batch_first=True, padding_value=-1.0, total_length=6)[0]

    return Model().eval(), (torch.randn(3, 6, 4), torch.tensor([6, 6, 6]))
