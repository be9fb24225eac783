"""Files from the Hugging Face hub, and finding out at once that it cannot be reached, which takes its client 30 s."""

import functools
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from torchparity.common.errors import UsageError, describe

PREFIX = "hf:"
_SECONDS = 6


def is_class_name(name: str) -> bool:
    """Whether ``hf:NAME`` means a class. Hub ids without an owner, such as ``gpt2``, are in lower case."""
    return name.isidentifier() and name[0].isupper() and not Path(name).is_dir()


def require(names: Iterable[str]) -> None:
    """Refuse an ``hf:NAME`` that would have to be downloaded, if there is no network."""
    for name in (name for name in names if not is_class_name(name) and not Path(name).expanduser().is_dir()):
        if (reason := _unreachable()) and not _is_cached(name):
            raise UsageError(
                f"hf:{name} is no folder here and has not been downloaded, and {reason}. "
                f"Where there is a network, run `hf download {name} --local-dir FOLDER`, and then name hf:FOLDER"
            )


def _parts(file: str) -> tuple[str, str]:
    """The repository, and the path in it."""
    parts = file.removeprefix(PREFIX).split("/")
    if len(parts) < 3 or "." not in parts[-1] or {"", ".", ".."} & set(parts):
        raise UsageError(f"{file} names no file; write hf:OWNER/NAME/PATH, as in hf:OWNER/NAME/onnx/model.onnx")
    return "/".join(parts[:2]), "/".join(parts[2:])


def download(file: str) -> Path:
    """``hf:OWNER/NAME/PATH``, into the hub's cache. Without a network, an earlier download serves."""
    from huggingface_hub import hf_hub_download

    repository, path = _parts(file)
    reason = _unreachable()
    try:
        return Path(hf_hub_download(repository, path, local_files_only=bool(reason)))
    except Exception as error:
        if not reason and _is_missing(file):
            reason = f"{repository} has no file {path}"
        raise UsageError(f"cannot download {file}: {reason or describe(error, 200)}") from None


def _is_missing(file: str) -> bool:
    """Whether the hub has said that it has no such file, which its cache records."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # It is not even a valid id.
        return not isinstance(try_to_load_from_cache(*_parts(file)), str | None)
    return False


def download_if_there(file: str) -> Path | None:
    """None only where the hub says that it has no such file. Another error must not change which files are run."""
    try:
        return download(file)
    except UsageError:
        if not _is_missing(file):
            raise
    return None


def downloaded(file: str) -> Path:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(*_parts(file))
    return Path(found) if isinstance(found, str) else download(file)


def _is_cached(name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # It is not even a valid id.
        return isinstance(try_to_load_from_cache(name, "config.json"), str)
    return False


@functools.cache
def _unreachable() -> str:
    """Why the hub does not answer, or nothing if it does. Without it, the client is told to use its cache alone."""
    from huggingface_hub import constants, get_session

    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    reasons = [f"it did not answer within {_SECONDS} s"]

    def ask() -> None:
        try:
            get_session().head(constants.ENDPOINT, timeout=_SECONDS + 1, follow_redirects=False)
            reasons.append("")
        except Exception as error:
            reasons.append(describe(error, 120))

    # The client's time limit does not cover looking up the host's name.
    (thread := threading.Thread(target=ask, daemon=True)).start()
    thread.join(_SECONDS)
    if reason := reasons[-1]:
        constants.HF_HUB_OFFLINE, os.environ["HF_HUB_OFFLINE"] = True, "1"  # The second is for the workers.
    return reason and f"{constants.ENDPOINT} cannot be reached ({reason})"
