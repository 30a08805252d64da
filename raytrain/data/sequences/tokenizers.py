"""Finds the tokenizer for chats or texts, with what its model says of it."""

import json
from dataclasses import dataclass, field
from typing import Any

from raytrain.config.section import SettingError
from raytrain.config.sequences import NO_TEMPLATE, SequenceSettings
from raytrain.data.files.downloads import model_file
from raytrain.data.files.sources import Source
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.data.text.tokenizers.existing import existing_tokenizer, files_of
from raytrain.data.text.tokenizers.published import CONFIG_FILES, auto_tokenizer, config_of, eos_token_ids
from raytrain.data.text.tokenizers.subword import SubwordTokenizer
from raytrain.errors import InputError
from raytrain.runs.folder import RunFolder
from raytrain.storage.location import Location

POSITION_LIMITS = ("max_position_embeddings", "n_positions", "max_target_positions", "max_seq_len")
_MODEL_FILES = ("config.json", "generation_config.json")


@dataclass(frozen=True)
class FoundTokenizer:
    """This is a tokenizer, with the settings that came with it."""

    tokenizer: Tokenizer
    max_length: int
    """`data.max_length`, or the most that the tokenizer's model can read if that is less."""
    config: dict[str, Any] = field(default_factory=dict)
    """Its special tokens and chat template, as in a tokenizer_config.json."""
    stop_tokens: list[str] = field(default_factory=list)
    """The tokens at which its model stops generating."""


def find_tokenizer(settings: SequenceSettings) -> FoundTokenizer:
    name = str(settings.tokenizer)
    assert settings.max_length
    if name.lower().endswith(".json") or RunFolder(Location.of(name)).record():
        tokenizer = existing_tokenizer(name)
        return FoundTokenizer(tokenizer, settings.max_length, {"eos_token": tokenizer.vocabulary[tokenizer.end]})
    model, generation = (_json_file(name, file) for file in _MODEL_FILES)
    loaded = auto_tokenizer(name)
    if not loaded.is_fast or len(loaded) <= len(loaded.all_special_tokens) + 1:
        raise InputError(f"{name} has no tokenizer.json, nor files to make one of. Name another in data.tokenizer.")
    config = config_of(loaded, loaded.get_vocab()) | {"model_input_names": loaded.model_input_names}
    end = next(filter(None, map(config.get, ("eos_token", "sep_token", "pad_token"))), None)
    if end is None:
        raise InputError(f"The tokenizer of {name} has no end token. Set eos_token in its tokenizer_config.json.")
    tokenizer = SubwordTokenizer(json.loads(loaded.backend_tokenizer.to_str()), end)
    text_model = model.get("text_config") or model
    limits = [settings.max_length, loaded.model_max_length, *map(text_model.get, POSITION_LIMITS)]
    max_length = min(limit for limit in limits if isinstance(limit, int) and limit > 1)
    stops = [index for index in eos_token_ids(generation or text_model) if 0 <= index < len(tokenizer.vocabulary)]
    return FoundTokenizer(tokenizer, max_length, config, [tokenizer.vocabulary[index] for index in stops])


def companion_files(settings: SequenceSettings, _: list[Source]) -> list[Source]:
    """The files that the tokenizer and the chat template are read from, unless they are on the hub."""
    files = files_of(str(settings.tokenizer), *CONFIG_FILES, *_MODEL_FILES)
    template = getattr(settings, "chat_template", None)
    if template in (None, NO_TEMPLATE):
        return files
    location = Location.of(str(template))
    if (location.info() or {}).get("type") != "file":
        raise SettingError("chat_template", f"is {template!r:.80}, which is no file. Name a Jinja file, or none.")
    return [*files, Source(location, location.name)]


def _json_file(model: str, file: str) -> dict[str, Any]:
    try:
        return dict(json.loads(model_file(model, file) or "{}"))
    except (ValueError, TypeError):
        raise InputError(f"The {file} of {model} is damaged. Download or save it again.") from None
