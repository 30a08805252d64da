"""The kinds of `data` whose rows are texts of any length: chats, preferences, and texts with labels."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from raytrain.config.data import FITTED_TOKENIZERS, DataSettings, Encoding, RowSettings, known_format
from raytrain.config.fields import LISTED, Count, Text
from raytrain.config.models import HuggingFaceSettings, ModelSettings
from raytrain.config.section import SettingError
from raytrain.config.tasks import TaskSettings

NO_TEMPLATE = "none"
Length = Annotated[Count, Field(ge=2, le=1 << 24)]


class SequenceSettings(DataSettings):
    """The keys of every kind of data whose rows are tokenized one by one."""

    companions = "raytrain.data.sequences.tokenizers:companion_files"
    tokenizer: Text | None = Field(
        None,
        description="A Hugging Face model, a `tokenizer.json` or a run to take the tokenizer from. Unset: that of "
        "the Hugging Face model in `model`.",
    )
    max_length: Length | None = Field(
        None,
        description="The most tokens in a row, beyond which it is cut. It is lowered to what the tokenizer's model "
        "can read. Unset: `task.window` if the task has one, and otherwise 1,024.",
    )
    format: Annotated[Text, AfterValidator(known_format)] | None = Field(
        None, description="The files' format: `jsonl`, `csv`, `parquet` or `arrow`. Unset: told by each file's name."
    )
    encoding: Encoding = Field("utf-8", description="The text encoding of CSV and JSON Lines files.")
    bad_records: Literal["stop", "skip"] = Field(
        "stop", description="What to do with a row that cannot be read. `skip` counts it and goes on."
    )

    def completed_for(self, task: TaskSettings, model: ModelSettings) -> Self:
        tokenizer = self.tokenizer
        if isinstance(model, HuggingFaceSettings) and (tokenizer is None or tokenizer in FITTED_TOKENIZERS):
            tokenizer = model.name
        max_length = self.max_length or getattr(task, "window", 1024)
        return super().completed_for(task, model).model_copy(update={"tokenizer": tokenizer, "max_length": max_length})


class ChatSettings(SequenceSettings):
    """Conversations, instructions, or prompts with completions. Only the assistant's turns are trained on."""

    target = "raytrain.data.sequences.chats:prepare_chats"
    default_task = "lm"
    defaults: ClassVar = {"model": {"kind": "huggingface"}, "task": {"window": 1024}}
    kind: Literal["chat"] = "chat"
    valid_limit: Count = Field(1000, description="The most rows to hold out.")
    chat_template: Text | None = Field(
        None,
        description="A Jinja file to use in place of the tokenizer's chat template. With `none`, a prompt and its "
        "answer are joined as they are.",
    )
    pack: bool = Field(
        True,
        description="Join the rows of a slice into one sequence without padding, if the model can keep them apart.",
    )

    def completed_for(self, task: TaskSettings, model: ModelSettings) -> Self:
        completed = super().completed_for(task, model)
        if completed.tokenizer is None or completed.tokenizer in FITTED_TOKENIZERS:
            raise SettingError(
                "data.tokenizer", "must name a Hugging Face model, a tokenizer.json or a run, as this model has none."
            )
        return completed


class PreferenceSettings(ChatSettings):
    """Prompts, each with a chosen and a rejected answer."""

    target = "raytrain.data.sequences.chats:prepare_preferences"
    default_task = "dpo"
    kind: Literal["preferences"] = "preferences"  # type: ignore[assignment]


class TextsSettings(SequenceSettings, RowSettings):
    """Texts or pairs of texts, each with a class, a number or a target text."""

    target = "raytrain.data.sequences.texts:prepare_texts"
    default_task = "classifier"
    defaults: ClassVar = {"model": {"kind": "huggingface"}}
    kind: Literal["texts"] = "texts"
    valid_limit: Count = Field(10_000, description="The most rows to hold out.")
    tokenizer: Text | None = Field(
        None,
        description="A Hugging Face model, a `tokenizer.json` or a run to take the tokenizer from, or `word` to learn "
        "the training words. Unset: that of the Hugging Face model in `model`, or else `word`.",
    )
    text_column: Annotated[list[Text], Field(min_length=1, max_length=2), LISTED] | None = Field(
        None, description="The column that holds the text, or two for pairs. Unset: found by its name or its cells."
    )
    label_column: Text | None = Field(
        None, description="The column that holds each row's class or number. Unset: found like `text_column`."
    )
    target_column: Text | None = Field(
        None, description="The column that holds the text to write, or the number. Unset: found like `text_column`."
    )
    answers: Literal["classes", "numbers", "texts"] | None = Field(
        None,
        description="What that column holds. Unset: what the task needs. For a task of your own, `texts` if "
        "`target_column` is set, and otherwise `classes`.",
    )

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.label_column and self.target_column:
            raise SettingError("target_column", "takes the place of data.label_column. Remove one of them.")
        if self.tokenizer in FITTED_TOKENIZERS and self.tokenizer != "word":
            raise SettingError("tokenizer", f"cannot be {self.tokenizer} for texts. Use word, or an existing one.")
        return self

    def completed_for(self, task: TaskSettings, model: ModelSettings) -> Self:
        completed = super().completed_for(task, model)
        if task.answers and self.answers not in (None, task.answers):
            raise SettingError("data.answers", f"must be {task.answers} for task.kind={task.kind}. Remove it.")
        answers = task.answers or self.answers or ("texts" if self.target_column else "classes")
        return completed.model_copy(update={"tokenizer": completed.tokenizer or "word", "answers": answers})
