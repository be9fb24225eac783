#!/usr/bin/env python3
"""The torchbench suite, with the flags of PyTorch's benchmarks/dynamo/torchbench.py."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2] / "src")  # this checkout's torchparity
    from torchparity.cli.dropin import main

    main("torchbench")
