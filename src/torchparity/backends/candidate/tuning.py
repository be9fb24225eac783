"""The configs of autotuned Triton kernels, which take turns in a check."""

_MOST_INTERPRETED, _MOST_ON_A_GPU = 8, 32


class Tuning:
    """Which config the autotuned kernels use: each its first one, in the next turn its second, and so on.

    On a GPU, turn 0 comes before these, and leaves the choice to the autotuner. That turn is the one that is timed.
    """

    def __init__(self, is_on_gpu: bool) -> None:
        self.is_on_gpu = is_on_gpu
        self._turn, self._first_turn = 0, int(is_on_gpu)
        self._names: dict[int, dict[str, str]] = {}  # by turn and kernel
        self.unchecked: dict[str, str] = {}

    @property
    def leaves_the_choice(self) -> bool:
        return self._turn < self._first_turn

    def choose(self, turn: int) -> None:
        self._turn = turn

    def in_order(self, kernel: str, configs: list[str]) -> list[str]:
        """A kernel's configs, from the one whose turn it is."""
        most = _MOST_ON_A_GPU if self.is_on_gpu else _MOST_INTERPRETED
        for turn, config in enumerate(configs[:most], self._first_turn):
            self._names.setdefault(turn, {}).setdefault(kernel, f"{config} in {kernel}")
        if len(configs) > most:
            reason = f"only the first {most} of the {len(configs)} configs of {kernel} were checked"
            self.unchecked[reason] = "Check the kernel with its other configs too."
        start = (self._turn - self._first_turn) % len(configs)
        return configs[start:] + configs[:start]

    def later_turns(self) -> list[str]:
        return [f"with {' and '.join(names.values())}" for turn, names in self._names.items() if turn]
