"""What the back ends for existing files share."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from torchparity.backends.base import BaseBackend
from torchparity.common.errors import UsageError, unknown
from torchparity.common.files import digest
from torchparity.models.case_options import CaseOptions


class FileBackend(BaseBackend):
    """An existing file, from any tool, that is checked against the model."""

    file: str | None = None

    format_name: ClassVar[str]
    flag: ClassVar[str]
    takes_folder: ClassVar[bool] = False
    is_existing_file = True
    shares_model = False  # The inputs that the file takes must not change those of other back ends.
    cannot_explain = "the values inside such a file cannot be read; explain the back end that made it"

    @property
    def path(self) -> Path:
        return Path(self.file or "")

    def validate_for(self, device_type: str) -> None:
        super().validate_for(device_type)
        if not self.file:
            raise UsageError(f"{self.base} needs a file; use --{self.flag} FILE")
        if not self.path.is_file() and not (self.takes_folder and self.path.is_dir()):
            raise unknown(f"{self.format_name} file", self.file, map(str, self.path.parent.glob(f"*.{self.flag}")))

    def check_case(self, options: CaseOptions, *, is_library_model: bool) -> None:
        if options.generate and is_library_model:
            raise UsageError(f"--generate cannot run a {self.format_name} file, for which there is no usual layout")

    def sources(self) -> dict[str, str]:
        """Those in a folder are known once it has run."""
        return {self.file or "": digest(self.path)} if self.path.is_file() else {}


def match(what: str, in_file: Sequence[str], in_model: Sequence[str]) -> list[int]:
    """For each of a file's values, its place among the model's: by name, or else by order.

    Example:
        >>> match("input", ["mask", "ids"], ["ids", "mask", "unused"])
        [1, 0]
        >>> match("input", ["input.1", "mask"], ["ids", "mask"])
        [0, 1]
    """
    free = [index for index, name in enumerate(in_model) if name not in in_file]
    unmatched = [name for name in in_file if name not in in_model]
    if unmatched and len(unmatched) != len(free):
        raise UsageError(
            f"cannot match the file's {what}s ({', '.join(in_file)}) to the model's ({', '.join(in_model)}) by name "
            f"or by order; write a target function whose {what}s have the file's names or order"
        )
    places = dict(zip(unmatched, free, strict=False))
    return [places[name] if name in places else in_model.index(name) for name in in_file]
