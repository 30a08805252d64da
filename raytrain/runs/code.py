"""The copy of users' modules in a run folder. Each version has a folder, and each checkpoint names its version."""

from raytrain.storage.location import Location
from raytrain.storage.records import DamagedError, Record
from raytrain.user_code.code import Code
from raytrain.user_code.credentials import credentials_in, require_no_credentials

CODE_FILE = "code.json"


class CodeRecord(Record):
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


def require_keepable(run: Location | None, code: Code) -> None:
    """Refuses code with a credential in it, unless the run has that very file already."""
    suspects = {path: text for path, text in code.sources.items() if credentials_in(text)}
    kept = {path: run and (run / "code" / code.digest / path).read() for path in suspects}
    new = {path: text for path, text in suspects.items() if kept[path] != text.encode()}
    require_no_credentials(new, "the run folder and its exports")


def keep_code(run: Location, code: Code) -> None:
    require_keepable(run, code)
    for path, text in code.sources.items():
        if (file := run / "code" / code.digest / path).read() != text.encode():
            file.write(text.encode())
