"""Lists the formats of files of records. A new one is a reader in `data/files/records`, and a line here."""

from typing import NamedTuple


class Format(NamedTuple):
    """How one file format is recognised and read."""

    reader: str
    """The `module:name` of its reader, below `data/files/records`."""
    suffixes: tuple[str, ...]
    has_lines: bool = False
    """Whether a message names a record by its line, or else by its row."""
    has_text: bool = True


FORMATS = {
    "jsonl": Format("json_lines:read_json", (".jsonl", ".ndjson", ".json"), has_lines=True),
    "csv": Format("separated:read_csv", (".csv", ".tsv"), has_lines=True),
    "parquet": Format("columnar:read_parquet", (".parquet", ".pq")),
    "arrow": Format("columnar:read_arrow", (".arrow", ".feather", ".ipc")),
    "npz": Format("columnar:read_npz", (".npz",), has_text=False),
}
TEXT_FORMATS = ("text", *(name for name, spec in FORMATS.items() if spec.has_text))
