"""Whether this process can still use its GPU. This module does not import torch."""

import sys


def why_lost() -> str:
    """After an illegal address or a failed assertion in a kernel, every call of CUDA fails until the process ends."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return ""
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        return f"a kernel has left the GPU unusable for this process ({str(error).splitlines()[0]})"
    return ""
