"""How another repository can install this very torchparity, which is on no package index."""

import json
import os
import shutil
import tempfile
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from torchparity import __version__
from torchparity.common.errors import UsageError
from torchparity.common.files import write_text
from torchparity.runner import process

WHEEL_NAME = f"torchparity-{__version__}-py3-none-any.whl"


def _distribution() -> metadata.Distribution:
    try:
        return metadata.distribution("torchparity")
    except metadata.PackageNotFoundError:
        raise UsageError("torchparity is not installed here, so say where to install it from with --source") from None


def git_requirement() -> str | None:
    """The commit that this was installed from, if any runner could fetch it: over HTTPS, with no credentials."""
    origin = json.loads(_distribution().read_text("direct_url.json") or "{}")
    url, commit = urlsplit(origin.get("url", "")), origin.get("vcs_info", {}).get("commit_id")
    reachable = commit and url.scheme == "https" and "@" not in url.netloc
    return f"torchparity @ git+{url.geturl()}@{commit}" if reachable else None


def wheel() -> bytes:
    """The installed package, packed again. It is pure Python, so its files are all that there is to it."""
    with tempfile.TemporaryDirectory() as folder:
        contents = Path(folder, "contents")
        shutil.copytree(
            Path(__file__).parents[2], contents / "torchparity", ignore=shutil.ignore_patterns("__pycache__")
        )
        for name in ("METADATA", "WHEEL", "entry_points.txt", "licenses/LICENSE"):
            write_text(contents / f"torchparity-{__version__}.dist-info" / name, _distribution().read_text(name) or "")
        same_bytes = os.environ | {"SOURCE_DATE_EPOCH": "0"}  # for the same files, whenever they are packed
        done = process.run_python(["-m", "wheel", "pack", str(contents), "--dest-dir", folder], same_bytes)
        if done.returncode:
            raise UsageError(f"cannot pack torchparity as a wheel, so name a --source: {done.stderr.strip()[-300:]}")
        return Path(folder, WHEEL_NAME).read_bytes()
