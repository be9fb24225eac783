"""Whether the user's own inputs take ``torch.compile`` past its limit on recompilation.

A check raises that limit, since generated inputs cause compilations that the user may never see.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torchparity.common import private_api
from torchparity.results.record import Cause, CauseKind


class Recompiles:
    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()  # by function

    @contextmanager
    def counting(self) -> Iterator[None]:
        counter = private_api.get("torch._dynamo.convert_frame:FRAME_COMPILE_COUNTER")
        before = Counter(counter)
        yield
        self._counts += counter - before

    def fallback(self) -> Cause | None:
        if not self._counts:
            return None
        most, limit = max(self._counts.values()), private_api.get("torch._dynamo:config").recompile_limit
        if most <= limit:
            return None
        message = (
            f"your own inputs and declared sizes make torch.compile compile one function {most} times, and after "
            f"{limit} it falls back to eager. Find the cause with TORCH_LOGS=recompiles, or raise "
            "torch._dynamo.config.recompile_limit in the model's file"
        )
        return Cause(kind=CauseKind.EAGER_FALLBACK, message=message)
