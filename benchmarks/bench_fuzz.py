"""What ``fuzz`` finds, what it must not find, and how fast it is. The part ``speed`` needs an idle machine.

planted: one search on a back end with ten faults, each in a pair of operators. clean: back ends that are right.
speed: programs a second.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from bench_fuzz_backends import PLANTED
from torchparity.results import store
from torchparity.results.payloads import FuzzData
from watch import target, watch

BACKENDS = Path(__file__).with_name("bench_fuzz_backends.py")
CLEAN = {f"{BACKENDS}:Eager": 10_000, "aot_eager": 1_000}
RATES = {"torchscript-onnx": 10, "dynamo-onnx": 3, "inductor": 5}
PROGRAMS, MOST_OPERATORS = 5_120, 4  # By then each pair of the commonest operators has had its turn.


def fuzz(backend: str, *flags: object) -> tuple[list[FuzzData], dict[str, FuzzData]]:
    """The parts of the search, and the findings by name."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "torchparity", "fuzz", "--backend", backend, "--out", out, *map(str, flags)]
        command.append("--no-explain")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{out}/inductor"  # An earlier run's kernels must not help.
        watch(command, exit_codes=(0, 1))
        results = store.load(Path(out)).results
    if broken := [result for result in results if result.status.is_failure and not FuzzData.of(result).lines]:
        raise SystemExit(f"{broken[0].case_id}: {broken[0].detail}")
    data = {result.model: FuzzData.of(result) for result in results}
    return [each for each in data.values() if each.generated], {name: each for name, each in data.items() if each.lines}


def planted(seed: int) -> bool:
    parts, named = fuzz(f"{BACKENDS}:Planted", "--programs", PROGRAMS, "--seed", seed)
    shrunk = [each for part in parts for each in part.findings if len(each.operators) <= MOST_OPERATORS]
    missed = 0
    for pair in PLANTED:
        numbers = [each.number for each in shrunk if set(pair) <= set(each.aten_operators)]
        print(f"{' then '.join(pair)}: {f'program {min(numbers)}' if numbers else 'not found'}")
        missed += not numbers
    print("findings:", *named)
    unproved = sum(not each.is_reproduced for each in named.values())
    held = [
        target(f"faults of {len(PLANTED)} that were missed or not shrunk", missed, 1),
        target("findings whose reproducer does not fail", unproved, 0),
    ]
    return all(held)


def clean(seed: int) -> bool:
    held = []
    for backend, programs in CLEAN.items():
        parts, found = fuzz(backend, "--programs", programs, "--seed", seed)
        print(f"{Path(backend).name}: {sum(part.checked for part in parts)} programs checked", *found)
        held.append(target("findings", len(found), 0))
    return all(held)


def speed(seed: int) -> bool:
    held = []
    for backend, least in RATES.items():
        parts, _ = fuzz(backend, "--seconds", 90, "--seed", seed)
        rate = sum(part.checked for part in parts) / max(part.seconds for part in parts)
        print(
            f"{backend}: {rate:.3g} programs a second (at least {least}) {'ok' if rate >= least else 'MISSED'}",
            flush=True,
        )
        held.append(rate >= least)
    return all(held)


def main() -> int:
    parts = {part.__name__: part for part in (planted, clean, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    return 0 if all([parts[name](arguments.seed) for name in arguments.only or parts]) else 1  # noqa: C419 (run all)


if __name__ == "__main__":
    sys.exit(main())
