"""Decides what a credential is, and takes credentials out of whatever is stored or shown."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

REFERENCE = re.compile(r"\$\{env:([A-Za-z_]\w*)\}", re.ASCII)
"""Stands for a variable's value, and is stored in its place."""
HIDDEN = "***hidden***"
"""Outside a URL, three stars alone may be an honest value, such as a separator."""
_MASK = re.compile(r"\*\*\*hidden\*\*\*|(?<=://)\*\*\*(?=@)|(?<=[=?&])\*\*\*(?![*\w])")

# Names are matched in snake case.
_SECRET_WORDS = (
    r"(pass(word|wd|phrase)|secret|credential|(?<![a-z])(cred|cookie|authorization|jwt|bearer|sas)"
    r"|(api|access|secret|private|account|auth|app|client|license|subscription|signing|encryption|session|service"
    r"|refresh|security|hf|hub|wandb|openai|github|aws)_?(key|token))s?"
)
_SECRET_NAME = re.compile(rf"{_SECRET_WORDS}(_id|_?\d+)?$")
_MAYBE_SECRET_NAME = re.compile(rf"(^|_)(key|token|auth|pass|pwd|pw|pat|sig|signature)$|{_SECRET_WORDS}_")
_HARMLESS_NAME = re.compile(
    r"_(file|filename|path|dir|env|var|variable|name|arn|column|col|field|header|type|mode|url|uri|prompt|pattern)s?$"
    r"|(^|_)(end|start|stop|pad|padding|eos|bos|unk|unknown|oov|sep|cls|mask|special|blank|image|placeholder)_token$"
    r"|(^|_)(sort|cache|primary|partition|group|label|target|input|image|text|data|object|s3|metric|public)_key$"
)
# An identifier is a few words and short numbers, as in pixel_values. A random key does not read like one.
_WORD = r"(?:[A-Z]?[a-z]++\d?+|\d{1,4}+)"
_IDENTIFIER = re.compile(rf"(?:{_WORD}[_./ ]?+){{1,8}}+")
_PLACEHOLDER = re.compile(
    r"<.*>|\[[A-Z]*\]|.*\{\w*\}|\$[A-Z_]+|%(\(\w+\))?s|\.\.\.|\*+|[\w./~-]+\.(json|pem|txt|ya?ml|env|key)"
)
# The keys of Hugging Face, OpenAI, AWS, GitHub, GitLab, Slack, Google and Databricks; JWTs, bearer tokens and PEM keys.
_ISSUED_KEY = re.compile(
    r"(?<![\w-])(hf_[A-Za-z0-9]{30,}|sk-(?=[\w-]*\d)[\w-]{32,}|(AKIA|ASIA)[A-Z0-9]{16}\b|gh[pousr]_[A-Za-z0-9]{30,}"
    r"|github_pat_\w{30,}|glpat-[\w-]{20,}|xox[abprs]-[\w-]{20,}|AIza[\w-]{35}|dapi[0-9a-f]{32}"
    r"|eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]+)|(?<=Bearer )(?![a-z]+\b(?![-=+/~]))[\w.~+/=-]{8,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(\s|\\n)+[\w+/=][^-]*(-----END [A-Z ]*-----)?"
)

_USER_INFO = re.compile(
    r"(?<![\w+.-])(?P<scheme>[\w+.-]++)://"
    # A password may hold a slash, so a host and a port are told from a user and a password by their looks.
    r"(?P<info>(?!(?:[\w-]+\.[\w.-]+|localhost):\d{1,5}[/?#]|[\w-]+:\d{4,5}/)[^/\s:\[]*+:(?:(?!://)\S)*|[^/\s?#]+)@"
)
_QUERY = re.compile(r"(://(?:(?!://)[^\s?])*+\?)([^\s'\"#]+)")
_SIGNING_PARAMETER = re.compile(r"^x_(amz|goog|oss)_|^(key_pair_id|google_access_id|policy|expires|hmac)$|(key|token)$")
# The parts of an Azure shared access signature.
_AZURE_PARAMETER = re.compile(r"s([vestpri]|rt|pr|ip|dd|k(oid|tid|[tesv]))")
_NAMING_PARAMETER = re.compile(r"(^|_)(id|gid|file|filename|path|name|split|format|version|revision|rev|ref|commit)$")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])(?:(--[\w.-]++) ++(?!-)|([\w.-]++)(?:=|['"]: ?(?=['"])))""")
_ASSIGNED = re.compile(r""""[^"\n]*"|'[^'\n]*'|[^\s;&'"]{1,4096}""")
# The mappings whose keys are the user's own words. A Dataset's splits may hold arguments.
_USER_MAPPINGS = ("args", "tags", "train", "valid", "test")
# Shorter values, such as "test", are also ordinary words in paths and messages.
_MIN_SECRET_LENGTH = 8

OnSecret = Callable[[str], object]

_watched: dict[str, str] = {}
"""The credentials of this process's configs, with what is shown in place of each."""


def redact(text: str) -> str:
    """Hides the credentials that show by their form or name, and those of the environment and the loaded configs."""
    known = {**dict.fromkeys(_secret_variables(), HIDDEN), **_watched}
    text = _mask_text(text, _ignore)
    for secret in sorted(known, key=len, reverse=True):
        text = text.replace(secret, known[secret])
    return text


def redact_settings(value: Any, key: str = "") -> Any:
    """Hides the credentials in a tree of settings, or in the part of it that stands under a dotted `key`."""
    return _mask_settings(value, key.split("."), _ignore)


def watch_for(settings: dict[str, Any]) -> None:
    """Teaches `redact` these settings' credentials, so that it hides them anywhere, as in the text of an error."""

    def watch(secret: str, shown: str = HIDDEN) -> None:
        # A plain word or number may occur by chance, so it must be longer.
        min_length = _MIN_SECRET_LENGTH + 3 if secret.isalpha() or secret.isdigit() else _MIN_SECRET_LENGTH - 1
        if len(secret) >= min_length:
            _watched[secret] = shown

    _mask_settings(settings, [], watch)
    for reference in REFERENCE.finditer(str(settings)):
        watch(os.environ.get(reference[1], ""), reference[0])


def is_masked(text: str) -> bool:
    return bool(_MASK.search(text))


def is_same_setting(key: str, old: Any, new: Any) -> bool:
    """Whether two values of a dotted key differ in nothing but their credentials. Either may be masked already."""
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(functools.partial(is_same_setting, key), old, new))
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(is_same_setting(f"{key}.{name}", old[name], new[name]) for name in old)
    if old == new or old is None or new is None:
        return bool(old == new)
    old = _without_signature(key, old)
    new = _without_signature(key, new)
    return isinstance(old, str) and isinstance(new, str) and (_mask_matches(old, new) or _mask_matches(new, old))


def holds_credential(text: str, name: str = "") -> bool:
    """Whether this is surely a credential, or has one in it. `name` is what it was assigned to."""
    found: list[str] = []
    _mask_text(text, found.append)
    return bool(found) or is_secret(name, text) or text in _secret_variables()


def issued_key_in(text: str) -> re.Match[str] | None:
    """Finds a key in a form that a well-known service hands out, which is recognised without a name."""
    return _ISSUED_KEY.search(text)


def is_secret(name: str, value: str) -> bool:
    """Whether this value is a credential, given the name that it is assigned to.

    `api_key` holds one, `end_token` does not, and `key` does unless its value reads as a plain name.
    """
    if not _is_secret_name(name) or _is_placeholder(value):
        return False
    name = _snake_case(name)
    if _SECRET_NAME.search(name):
        return True
    if len(value) < _MIN_SECRET_LENGTH - 1:
        return False
    if name.endswith(("pw", "pwd")):
        return not value.startswith("/")
    # A tokenizer's special tokens have brackets.
    return not re.search(r"[<>\[\]]", value) and (name.endswith("token") or not _IDENTIFIER.fullmatch(value))


@functools.lru_cache(4096)
def _is_secret_name(name: str) -> bool:
    name = _snake_case(name)
    return bool(_SECRET_NAME.search(name) or _MAYBE_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def _is_placeholder(value: str) -> bool:
    """Whether the value is empty or masked, or only says where the real one is."""
    return not value or bool(REFERENCE.search(value) or is_masked(value) or _PLACEHOLDER.fullmatch(value))


def _snake_case(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z0-9])(?=[A-Z])", "_", name).strip("_").lower()


def _ignore(_: str) -> None:
    pass


def _secret_variables() -> list[str]:
    """Lists the credentials in the environment. It is read each time, since a program may set one at any point."""
    return [value for name, value in os.environ.items() if len(value) >= _MIN_SECRET_LENGTH and is_secret(name, value)]


def _mask_settings(value: Any, path: list[str], on_secret: OnSecret) -> Any:
    if isinstance(value, dict):
        return {key: _mask_settings(item, [*path, str(key)], on_secret) for key, item in value.items()}
    if isinstance(value, list):
        return [_mask_settings(item, path, on_secret) for item in value]
    user_keys = next((path[index + 1 :] for index, part in enumerate(path) if part in _USER_MAPPINGS), [])
    if type(value) is int and user_keys and re.search("pass(word|wd)$", user_keys[-1], re.IGNORECASE):
        return HIDDEN
    if not isinstance(value, str):
        return value
    masked = _mask_text(value, on_secret) if user_keys or "://" in value else value
    if user_keys and (
        any(is_secret(name, value) for name in user_keys) or (masked == value and value in _secret_variables())
    ):
        on_secret(value)
        return HIDDEN
    return masked


def _mask_text(text: str, on_secret: OnSecret) -> str:
    """Hides the credentials in URLs, in assignments and in issued keys, and tells `on_secret` of each sure one.

    A query parameter that only might be a credential is hidden all the same.
    """

    def issued(match: re.Match[str]) -> str:
        on_secret(match[0])
        return HIDDEN

    text = _USER_INFO.sub(lambda match: _mask_user_info(match, on_secret), text)
    text = _QUERY.sub(lambda match: match[1] + _mask_query(match[2], on_secret), text)
    return _ISSUED_KEY.sub(issued, _mask_assignments(text, on_secret))


def _mask_user_info(match: re.Match[str], on_secret: OnSecret) -> str:
    user, colon, password = REFERENCE.sub("{}", match["info"]).partition(":")
    # Alone, a name is a token on the web. Elsewhere it is a login, or Azure's container.
    if not colon and "http" not in match["scheme"]:
        return match[0]
    secret = password if colon else user
    if _is_placeholder(secret):
        return match[0]
    on_secret(secret)
    return f"{match['scheme']}://***@"


def _mask_query(query: str, on_secret: OnSecret) -> str:
    """Hides a URL's signing parameters, and keeps those that say which data is meant, such as `id=3&split=train`."""
    is_azure = "&sig=" in f"&{query}"
    parameters = []
    for parameter in query.split("&"):
        name, sign, value = parameter.partition("=") if "=" in parameter else ("", "", parameter)
        decoded = unquote(value)
        is_hidden = is_secret(name, value) or (decoded != value and _has_inner_credential(decoded))
        if is_hidden:
            on_secret(value)
        elif not _is_placeholder(value):
            is_hidden = _may_be_signature(_snake_case(name), value, is_azure)
        parameters.append(f"{name}{sign}***" if is_hidden else parameter)
    return "&".join(parameters)


def _may_be_signature(name: str, value: str, is_azure: bool) -> bool:
    """Whether a query parameter has a name that signed URLs use, or a long value that does not read as words."""
    if is_azure and _AZURE_PARAMETER.fullmatch(name):
        return True
    if (_SIGNING_PARAMETER.search(name) or _MAYBE_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name):
        return True
    words = re.sub(r"[^\w.]+", "_", unquote(value)).strip("_.")
    return len(value) >= 12 and not _IDENTIFIER.fullmatch(words) and not _NAMING_PARAMETER.search(name)


def _has_inner_credential(value: str) -> bool:
    """Whether a query parameter is itself a connection string or a URL with a credential in it."""
    return _mask_assignments(value, _ignore) != value or bool(_USER_INFO.search(value))


def _mask_assignments(text: str, on_secret: OnSecret) -> str:
    """Hides the values in `password=X`, `--api-key X`, `"token": "X"` and the like."""
    parts: list[str] = []
    done = 0
    for match in _ASSIGNMENT.finditer(text):
        name = (match[1] or match[2]).rpartition(".")[2]
        if match.start() < done or not _is_secret_name(name):
            continue
        given = _ASSIGNED.match(text, match.end())
        if given is None:
            continue
        value = given[0].strip("'\"")
        if is_secret(name, value):
            on_secret(value)
            parts += [text[done : given.start()], given[0].replace(value, HIDDEN)]
            done = given.end()
    return "".join([*parts, text[done:]])


def _without_signature(key: str, value: Any) -> Any:
    """Masks the value, and drops its masked query parameters, since a fresh signature may have other ones."""
    if isinstance(value, str):
        value = REFERENCE.sub(lambda match: os.environ.get(match[1], match[0]), value)
    value = redact_settings(value, key)
    return re.sub(r"&[^&=]+=\*\*\*(?=[&#]|$)", "", value.replace("?", "&")) if isinstance(value, str) else value


def _mask_matches(masked: str, other: str) -> bool:
    """Whether `other` could be the text that was masked. Older runs stored a URL's whole query as one mask."""
    stem = masked.removesuffix("&***")
    pattern = ".*".join(map(re.escape, _MASK.split(stem)))
    if stem != masked:
        pattern += "([&#].*)?"
    return bool(re.fullmatch(pattern, other, re.DOTALL))
