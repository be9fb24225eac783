"""Runs a program of this Python's environment that has no ``-m`` form, whatever is on PATH."""

import os
import sys
import sysconfig
from pathlib import Path

if __name__ == "__main__":
    program = Path(sysconfig.get_path("scripts"), sys.argv[1])
    if not program.exists():
        sys.exit(f"{sys.argv[1]} is not installed beside {sys.executable}; it comes with torchparity[dev]")
    os.execv(program, sys.argv[1:])
