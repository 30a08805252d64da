"""What a Hugging Face language model says about talking to it: chat template, special tokens, generation settings."""

from typing import Any

from raytrain.config.models import HuggingFaceSettings
from raytrain.data.files.downloads import json_file, model_file, name_and_revision, unreachable
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.data.text.tokenizers.subword import SubwordTokenizer
from raytrain.models.transformers_import import quiet_transformers

_TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


def end_tokens(generation: dict[str, Any]) -> list[int]:
    """A chat model may have several, one of which ends its turn."""
    named = generation.get("eos_token_id")
    return [named] if isinstance(named, int) else list(named or ())


def text_conventions(settings: HuggingFaceSettings, schema: Tokenizer) -> dict[str, Any]:
    """Generation settings belong to the weights, so a model that starts from nothing has none."""
    generation = json_file(settings.name, "generation_config.json") if settings.pretrained else {}
    return {"generation": generation, "tokenizer": tokenizer_settings(settings.name, schema)}


def tokenizer_settings(model: str, schema: Tokenizer) -> dict[str, Any]:
    """The chat template and special tokens of a model's tokenizer, or nothing if the run has another vocabulary."""
    if not isinstance(schema, SubwordTokenizer):
        return {}
    if json_file(model, "tokenizer.json").get("model", {}).get("vocab") != schema.definition["model"]["vocab"]:
        return {}
    for file in _TOKENIZER_FILES:  # transformers would take a hub that is down for one without the file.
        model_file(model, file)
    name, revision = name_and_revision(model)
    with quiet_transformers() as transformers:
        try:
            # Some special tokens are in no file: they are defaults of the tokenizer's class.
            own = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        except Exception as error:  # The hub's errors and the tokenizers' share no base class.
            raise unreachable(model, error, "its tokenizer") from None
    known = set(schema.vocabulary)
    return {
        **{role: token for role, token in own.special_tokens_map.items() if isinstance(token, str) and token in known},
        "additional_special_tokens": [str(token) for token in own.extra_special_tokens if str(token) in known],
        **{key: getattr(own, key) for key in ("chat_template", "model_max_length", "padding_side", "truncation_side")},
    }
