"""Writes YAML in which text stays text, also for Kubernetes, which reads `no` and `1e3` by YAML 1.1's rules."""

import io
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

_PLAIN = re.compile(r"(?!(y|n|yes|no|on|off|true|false|null)$)[a-z/][\w./:@=+ -]*", re.IGNORECASE | re.ASCII)
_BLOCK = re.compile(r"[^\s][ -~\n]*\n")


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        style = None if _PLAIN.fullmatch(text) else "|" if _BLOCK.fullmatch(text) and text.isascii() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Representer.add_representer(str, _Representer.represent_text)


def yaml_text(*documents: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer, yaml.default_flow_style, yaml.width = _Representer, False, 1 << 30
    yaml.allow_unicode = False  # Escapes pass through any locale.
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump_all(documents, text := io.StringIO())
    return text.getvalue()
