"""The formats of files of records. A new one is a reader in `data/records`, and a line here."""

from typing import NamedTuple


class Format(NamedTuple):
    reader: str
    """Its `module:name` below `data/records`."""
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
TEXT_FORMATS = ("text", *(name for name, each in FORMATS.items() if each.has_text))
