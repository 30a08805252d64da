"""Checks that a built-in task and a built-in model can read the data, and chooses the task that suits it."""

from typing import Any

from torch import nn

from raytrain.config.data import DataSettings, TokenSettings
from raytrain.config.models import SentenceLstmSettings, SoftmaxSettings
from raytrain.config.section import SettingError
from raytrain.config.settings import Config, EvalSettings
from raytrain.config.tasks import ClassifierSettings, LanguageSettings
from raytrain.data.images.schema import ImageSchema
from raytrain.data.prepared.schema import Schema
from raytrain.data.sequences.schema import ChatSchema, TextsSchema
from raytrain.data.text.tokenizers.base import Tokenizer
from raytrain.tasks.chat import ChatModelling, ChatTask
from raytrain.tasks.classifier import Classification
from raytrain.tasks.generation import ChatModel, LanguageModel
from raytrain.tasks.huggingface import is_huggingface
from raytrain.tasks.inputs import LabelledSchema
from raytrain.tasks.language import LanguageModelling, NextTokenPrediction
from raytrain.tasks.multi_label import MultiLabelClassification
from raytrain.tasks.prompts import PromptEncoder
from raytrain.tasks.task import Task
from raytrain.user_dataset.schema import DatasetSchema

_DEFAULT_CONTEXT = 1024


def require_readable(config: Config, schema: Schema) -> None:
    offered = schema.offered()
    images = offered["schema"] if isinstance(offered["schema"], ImageSchema) else None
    if config.task.data_kind == "images" and not config.task.takes_any_input:
        _require_images(config, images, "task.kind", f"is {config.task.kind}, which ", "Name a task of your own.")
    elif config.task.takes_any_input and config.eval.attack:
        _require_images(config, images, "eval.attack", "", "Remove it.")
    if not config.model.family:
        return
    has_features = offered.get("feature_count") and "class_count" in offered
    if config.model.family == "language":
        can_read = "vocabulary_size" in offered
    elif isinstance(config.model, SentenceLstmSettings):
        can_read = isinstance(schema, TextsSchema)
    else:
        can_read = bool(images or (has_features and isinstance(config.model, SoftmaxSettings)))
    if not can_read:
        advice = "Use softmax, or name a model of your own." if has_features else "Name a model of your own."
        if isinstance(schema, TextsSchema):
            advice = "Use huggingface or sentence_lstm, or name a model of your own."
        raise config.mistake("model.kind", f"is {config.model.kind}, which cannot read this data. {advice}")


def _require_images(config: Config, images: ImageSchema | None, key: str, lead: str, advice: str) -> None:
    if images is None:
        raise config.mistake(key, f"{lead}needs samples of an image (channels, height, width) and a class. {advice}")
    if images.multi_label:
        problem = f"{lead}needs one class for an image, and this data has several"
        raise config.mistake(key, f"{problem}. {advice} With data.multi_label=false, each combination is a class.")


def language_task(
    model: nn.Module, settings: LanguageSettings, schema: Tokenizer | ChatSchema, data: DataSettings
) -> NextTokenPrediction:
    task_class: Any = ChatModelling if isinstance(schema, ChatSchema) else LanguageModelling
    task: NextTokenPrediction = task_class(model, settings, schema, data)
    return task


def language_model_of(task: Task, config: Config, schema: Schema) -> LanguageModel | None:
    """Returns what generates text with a task's model. Under a user's task, that must be plainly a causal one."""
    if isinstance(task, LanguageModelling | ChatTask):
        return task.language_model
    model: Any = task.model
    is_causal = is_huggingface(model) and model.can_generate() and not model.config.is_encoder_decoder
    if not is_causal and config.model.family != "language":
        return None
    if isinstance(schema, ChatSchema):
        return ChatModel(model, schema)
    if not isinstance(schema, Tokenizer) or not isinstance(config.data, TokenSettings):
        return None
    window = getattr(model, "context", None) or _DEFAULT_CONTEXT
    return LanguageModel(model, PromptEncoder.of(schema, config.data), window, reverse=False)


def classifier_task(
    model: nn.Module,
    settings: ClassifierSettings,
    schema: LabelledSchema,
    evaluation: EvalSettings,
    dataset_schema: DatasetSchema | None = None,
) -> Classification:
    task_class = MultiLabelClassification if schema.multi_label else Classification
    task = task_class(model, settings, dataset_schema or schema, evaluation)
    inputs = task.model_inputs
    if evaluation.attack and not (inputs.are_images and len(inputs.example(task.class_weights.device).values) == 1):
        raise SettingError("kind", "can attack only a model whose one input is images. Remove eval.attack.")
    return task
