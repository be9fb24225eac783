"""Runs the examples in docstrings. A package in which none ran has failed."""

import argparse
import contextlib
import sys
import tempfile

import xdoctest


def check(package: str) -> bool:
    # Some examples write files where they run.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        config = {"default_runtime_state": {"IGNORE_WHITESPACE": True}}
        counts = xdoctest.doctest_module(package, command="all", argv=[], style="google", verbose=1, config=config)
    passed, failed, skipped = (counts.get(f"n_{outcome}", 0) for outcome in ("passed", "failed", "skipped"))
    print(f"{package}: {passed} passed, {failed} failed, {skipped} skipped" + ("" if passed else "; no example ran"))
    return passed > 0 and not failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", default=["torch.onnx", "torchparity"])
    sys.exit(0 if all([check(package) for package in parser.parse_args().packages]) else 1)  # noqa: C419 (run them all)
