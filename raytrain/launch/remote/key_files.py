"""Recognises the files that hold keys or passwords, by their names or their content."""

import re
from pathlib import Path

from pathspec import GitIgnoreSpec

from raytrain.redaction import holds_credential
from raytrain.user_code.credentials import credentials_in

_NAMES = GitIgnoreSpec.from_lines(
    [
        *("*.env", ".env.*", ".netrc", ".pgpass", "kubeconfig*", "*.tfstate", "*.tfvars", "kaggle.json"),
        *("*.pem", "*.key", "*.p12", "*.pfx", "*.jks", "*.ppk", "*.keytab", "id_rsa*", "id_ecdsa*", "id_ed25519*"),
        *("credentials", "*credentials.json", "*accesskeys.csv", "*service[-_]account*.json", "client_secret*.json"),
        *("secrets.y*ml", "secrets.json", "secrets.toml", "token", "*[-_]token", "*api[-_]key", "*api[-_]key.txt"),
    ]
)
_SETTINGS_SUFFIXES = (".py", ".ipynb", ".sh", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".properties")
# Any other file that is larger than a key is data.
_MAX_BYTES = 1 << 12
_MAX_SETTINGS_BYTES = 1 << 18
_ENTRY = re.compile(r"""^[ \t-]*+(?:export )?["']?([\w.-]++)["']? *+[:=] *+["']?([^\s"',]{8,})""", re.MULTILINE)


def has_key_name(path: Path) -> bool:
    return _NAMES.match_file(path.name.lower())


def holds_keys(path: Path) -> bool:
    if has_key_name(path) or has_key_name(path.resolve()):
        return True
    if path.stat().st_size > (_MAX_SETTINGS_BYTES if path.suffix in _SETTINGS_SUFFIXES else _MAX_BYTES):
        return False
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if path.suffix == ".py":
        return bool(credentials_in(text))
    return holds_credential(text) or any(holds_credential(value, name) for name, value in _ENTRY.findall(text))
