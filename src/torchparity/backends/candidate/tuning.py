"""The configs of autotuned Triton kernels, which take turns in a check."""

_MOST_CONFIGS = 8


class Tuning:
    """Which config the autotuned kernels use: each its first one in turn 0, its second in turn 1, and so on."""

    def __init__(self) -> None:
        self._turn = 0
        self._names: dict[int, dict[str, str]] = {}  # by turn and kernel
        self.unchecked: dict[str, str] = {}

    def choose(self, turn: int) -> None:
        self._turn = turn

    def in_order(self, kernel: str, configs: list[str]) -> list[str]:
        """A kernel's configs, from the one whose turn it is."""
        for turn, config in enumerate(configs[:_MOST_CONFIGS]):
            self._names.setdefault(turn, {}).setdefault(kernel, f"{config} in {kernel}")
        if len(configs) > _MOST_CONFIGS:
            reason = f"only the first {_MOST_CONFIGS} of the {len(configs)} configs of {kernel} were checked"
            self.unchecked[reason] = "Check the kernel with its other configs too."
        start = self._turn % len(configs)
        return configs[start:] + configs[:start]

    def later_turns(self) -> list[str]:
        return [f"with {' and '.join(names.values())}" for turn, names in self._names.items() if turn]
