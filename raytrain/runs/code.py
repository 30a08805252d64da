"""Stores the user's modules in a run folder. Each version has a folder, and each checkpoint names its version."""

from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError, Record
from raytrain.user_code.code import Code
from raytrain.user_code.credentials import credentials_in, require_no_credentials

CODE_FILE = "code.json"
_COPIED_INTO = "the run folder and its exports"


class CodeRecord(Record):
    """Names one version of the user's modules, which the run folder holds in `code/DIGEST`."""

    digest: str
    files: list[str]

    @classmethod
    def of(cls, code: Code) -> "CodeRecord":
        return cls(digest=code.digest, files=list(code.sources))

    def load(self, run: Location) -> Code:
        folder = run / "code" / self.digest
        code = Code(sources={path: ((folder / path).read() or b"").decode(errors="replace") for path in self.files})
        if code.digest != self.digest:
            raise DamagedError(f"The code in {folder} is missing or has been edited. Restore it from a copy.")
        return code


def require_storable(run: Location | None, code: Code) -> None:
    """Refuses code with a credential in it, unless the run has that very file already."""
    suspects = {path: text for path, text in code.sources.items() if credentials_in(text)}
    if run:
        suspects = _not_stored(run / "code" / code.digest, suspects)
    require_no_credentials(suspects, _COPIED_INTO)


def store_code(run: Location, code: Code) -> None:
    """Writes the files that the run or export lacks, unless one of those holds a credential."""
    folder = run / "code" / code.digest
    missing = _not_stored(folder, code.sources)
    require_no_credentials(missing, _COPIED_INTO)
    for path, text in missing.items():
        (folder / path).write(text.encode())


def _not_stored(folder: Location, sources: dict[str, str]) -> dict[str, str]:
    return {path: text for path, text in sources.items() if (folder / path).read() != text.encode()}
