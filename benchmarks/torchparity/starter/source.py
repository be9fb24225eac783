"""How another repository can install this very torchparity, which is on no package index."""

import base64
import hashlib
import io
import json
import zipfile
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from torchparity import __version__
from torchparity.errors import UsageError
from torchparity.files import format_csv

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
    package, info = Path(__file__).parents[1], f"torchparity-{__version__}.dist-info"
    files = {
        f"torchparity/{path.relative_to(package).as_posix()}": path.read_bytes()
        for path in sorted(package.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        files[f"{info}/{name}"] = (_distribution().read_text(name) or "").encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: torchparity\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = [(name, f"sha256={_hash(data)}", len(data)) for name, data in files.items()]
    files[f"{info}/RECORD"] = format_csv([*record, (f"{info}/RECORD", "", "")]).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)  # with a fixed date, so that the same files give the same bytes
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
