"""Asks transformers for a published model's tokenizer, since some of its settings are in no file."""

from collections.abc import Container
from typing import Any

from raytrain.data.files.downloads import model_file, name_and_revision, unreachable
from raytrain.extras import quiet_transformers

CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


def auto_tokenizer(model: str) -> Any:
    name, revision = name_and_revision(model)
    with quiet_transformers() as transformers:
        for file in CONFIG_FILES:  # transformers would take a hub that is down for one without the file.
            model_file(model, file)
        try:
            return transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        except Exception as error:  # The hub's errors and the tokenizers' share no base class.
            raise unreachable(model, error, "its tokenizer") from None


def config_of(tokenizer: Any, vocabulary: Container[str]) -> dict[str, Any]:
    """Returns its chat template and the special tokens that the vocabulary has, as in tokenizer_config.json."""
    roles = tokenizer.special_tokens_map.items()
    config: dict[str, Any] = {role: token for role, token in roles if isinstance(token, str) and token in vocabulary}
    extra = map(str, tokenizer.extra_special_tokens)
    config["additional_special_tokens"] = [token for token in extra if token in vocabulary]
    for key in ("chat_template", "model_max_length", "padding_side", "truncation_side"):
        config[key] = getattr(tokenizer, key)
    return config


def eos_token_ids(generation: dict[str, Any]) -> list[int]:
    """Lists a generation config's end tokens. A chat model may have several, one of which ends its turn."""
    ids = generation.get("eos_token_id")
    return [ids] if isinstance(ids, int) else list(ids or ())
