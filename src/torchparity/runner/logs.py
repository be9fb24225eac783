"""A case's log, which stays small however much the case prints."""

from pathlib import Path

HEAD_BYTES = 2**19
TAIL_BYTES = 2**16


class CaseLog:
    """The start goes to disk as it comes. Of the rest only the end is kept, and written on closing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = 0
        self._tail = b""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")

    def write(self, data: bytes) -> None:
        room = max(0, HEAD_BYTES - self._size)
        if room:
            self._append(data[:room])
        self._tail = (self._tail + data[room:])[-TAIL_BYTES:]
        self._size += len(data)

    def close(self, last_line: str) -> None:
        left_out = self._size - HEAD_BYTES - len(self._tail)
        gap = f"\n[{left_out} bytes left out]\n".encode() if left_out > 0 else b""
        self._append(gap + self._tail + f"{last_line}\n".encode())

    def _append(self, data: bytes) -> None:
        with self._path.open("ab") as file:
            file.write(data)
