"""Renders conversations with a chat template, and finds the assistant's turns in the text.

Few templates mark those turns, so each is found by rendering the conversation up to it, with it and without.
"""

import datetime
import functools
import json
import re
from collections.abc import Collection
from typing import Any

from raytrain.data.sequences.conversations import Conversation, Message, shared_length
from raytrain.data.text.documents import BadRecord
from raytrain.data.text.tokenizers.base import Document
from raytrain.extras import quiet_transformers

# Some templates write today's date, and the same files must give the same rows on any day.
_TODAY = datetime.datetime(2025, 1, 1)
_DATE_FIELDS = "".join(f"|replace('%{code}', '{_TODAY.strftime(f'%{code}')}')" for code in "aAbBdHIjmMpSyY")
_FIXED_DATE = f"{{% macro strftime_now(format) %}}{{{{ format|replace('%-d', '1'){_DATE_FIELDS} }}}}{{% endmacro %}}"
_MARK = "raytrain_probe"
_ASKED: Message = {"role": "user", "content": "Hello."}
_ANSWERED: Message = {"role": "assistant", "content": "Hi."}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "look_up", "arguments": {"word": "river"}}}


def plain_template(start: str) -> str:
    """A template for a model that has none. `start` is what its tokenizer puts before a text."""
    return (
        f"{{{{ {json.dumps(start)} }}}}"
        "{% for message in messages %}"
        "{{ message.role | capitalize }}:{{ '\\n' + message.content }}"
        "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
    )


class ChatTemplate:
    """Renders with the template in a tokenizer's config. Without one, it joins the messages as they are."""

    def __init__(self, config: dict[str, Any], special: Collection[str], stops: Collection[str], start: str) -> None:
        """`stops` are the tokens at which the model stops, and `start` is what the tokenizer puts before a text."""
        with quiet_transformers():
            from transformers.utils.chat_template_utils import render_jinja_template
        self._render_jinja = render_jinja_template
        source: Any = config.get("chat_template")
        self._sources = source if isinstance(source, dict) else {"default": source}
        self._tokens = {role: token for role, token in config.items() if role.endswith("_token")}
        self._start = start
        self._stops = {*stops, config["eos_token"]}
        self._ender = re.compile("|".join(map(re.escape, sorted({*special, *self._stops}, key=len, reverse=True))))
        self._is_raw = source is None
        self._wants_parts = False
        """Whether a content must be a list of parts, as it must for some models that also see."""
        self._wants_parts = not self._shows([{"role": "user", "content": f"{_MARK}1"}], [], marks=1)

    @functools.cached_property
    def end_token(self) -> str:
        """The token that ends an assistant's turn. Where the template has none, the next turn's first may do that."""
        said = [_ASKED, {"role": "assistant", "content": _MARK}]
        _, is_shown, closing = self._render(said).rpartition(_MARK)
        if not is_shown:
            raise BadRecord("the chat template leaves the answer out")
        between = self._render([*said, _ASKED]).rpartition(_MARK)[2].partition(_ASKED["content"])[0]
        if tokens := self._ender.findall(closing):
            return str(next((token for token in tokens if token in self._stops and token in between), tokens[0]))
        opening = self._ender.match(between.lstrip())
        return opening[0] if opening else str(self._tokens["eos_token"])

    def prompt(self, messages: list[Message]) -> str:
        """Renders messages so that the assistant speaks next."""
        if self._is_rendered(messages):
            return str(messages[0]["content"])
        adapted = self.adapted(Conversation(messages, []))
        return self._render(adapted.messages, add_generation_prompt=True)

    def documents(self, conversation: Conversation) -> list[Document]:
        """Returns the conversation's text, with the spans of the trained turns and their end tokens.

        A template may write a turn otherwise once more follow it, as Qwen3's drops the reasoning. Such a turn gets a
        document of its own, which ends with it.
        """
        messages, tools, first_trained, is_plain = self.adapted(conversation)
        trained = [index for index in range(max(1, first_trained), len(messages)) if _is_trained(messages[index])]
        if not trained:
            return []
        if is_plain and self._is_rendered(messages[:1]):
            prompt = messages[0]["content"]
            return [self._ended(prompt + messages[1]["content"], len(prompt))]
        turns = [self._up_to(messages[: index + 1], tools) for index in trained]
        whole = turns[-1].text
        spans: list[tuple[int, int]] = []
        apart = []
        for turn in turns:
            assert turn.trained
            start, stop = turn.trained[0]
            if whole.startswith(turn.text[:stop]):
                spans.append((start, stop))
            else:
                apart.append(turn)
        return [*apart, Document(whole, tuple(spans))]

    def adapted(self, conversation: Conversation) -> Conversation:
        """Writes into the messages' text whatever this template would drop or refuse: tools, or a system prompt."""
        messages, tools, first_trained, is_plain = conversation
        count = len(messages)
        if uses_tools(conversation) and not self.takes_tools:
            messages = _with_tools_as_text(messages, tools)
            tools = []
        if messages[0]["role"] == "system" and len(messages) > 1 and not self._takes_system:
            content = f"{messages[0]['content']}\n\n{messages[1]['content']}"
            messages = [{**messages[1], "content": content}, *messages[2:]]
        return Conversation(messages, tools, first_trained and first_trained + len(messages) - count, is_plain)

    @functools.cached_property
    def takes_tools(self) -> bool:
        function = {"name": "look_up", "description": f"{_MARK}1", "parameters": {"type": "object", "properties": {}}}
        call = {**_CALL, "function": {"name": "look_up", "arguments": {"word": f"{_MARK}2"}}}
        result = {"role": "tool", "content": f"{_MARK}3", "tool_call_id": _CALL["id"], "name": "look_up"}
        messages = [_ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}, result, _ANSWERED]
        return self._shows(messages, [{"type": "function", "function": function}], marks=3)

    @functools.cached_property
    def _takes_system(self) -> bool:
        return self._shows([{"role": "system", "content": f"{_MARK}1"}, _ASKED], [], marks=1)

    @functools.cached_property
    def _trailer(self) -> str:
        """What the template writes after the last turn's end token, such as a line break."""
        closing = self._render([_ASKED, {"role": "assistant", "content": _MARK}]).rpartition(_MARK)[2]
        return closing.partition(self.end_token)[2]

    def _shows(self, messages: list[Message], tools: list[Any], marks: int) -> bool:
        try:
            text = self._render(messages, tools)
        except BadRecord:
            return False
        return all(f"{_MARK}{number + 1}" in text for number in range(marks))

    def _is_rendered(self, prompt: list[Message]) -> bool:
        """Whether a lone prompt is written in the template already, as in many files of prompts and completions."""
        if self._is_raw or len(prompt) != 1:
            return False
        return self._header is not None and prompt[0]["content"].rstrip().endswith(self._header)

    @functools.cached_property
    def _header(self) -> str | None:
        """What stands between the user's words and the assistant's, if a special token makes it unmistakable."""
        asked = self._render([{"role": "user", "content": _MARK}], add_generation_prompt=True)
        header = asked.rpartition(_MARK)[2].strip()
        return header if self._ender.search(header) else None

    def _up_to(self, messages: list[Message], tools: list[Any]) -> Document:
        """Renders messages of which only the last is trained on."""
        text = self._render(messages, tools)
        prompt = self._render(messages[:-1], tools, add_generation_prompt=True)
        start = shared_length(prompt, text)
        said = messages[-2]["content"].strip()
        ending = said + prompt.rpartition(said)[2] if said else ""
        if said and said in prompt[start:] and ending in text[start:]:
            # As Mistral's does, it writes the prompt otherwise once that has an answer. The model will see the former.
            return self._ended(prompt + text[start:].partition(ending)[2], len(prompt))
        for token in self._ender.finditer(text):
            if token.start() < start < token.end():  # The two part within a token, which is then the assistant's.
                start = token.start()
        return self._ended(text, start)

    def _ended(self, text: str, start: int) -> Document:
        """Makes the span from `start` reach to the end token, which is added if the text lacks one."""
        turn = text[start:].removesuffix(self._trailer).rstrip()
        if any(token.end() == len(turn) for token in self._ender.finditer(turn)):
            return Document(text, ((start, start + len(turn)),))
        return Document(text + self.end_token, ((start, len(text) + len(self.end_token)),))

    def _render(self, messages: list[Message], tools: list[Any] | None = None, **options: bool) -> str:
        if self._is_raw:
            return self._start + "".join(message["content"] for message in messages)
        if self._wants_parts:
            messages = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
        source = self._sources.get("tool_use" if tools else "default") or next(iter(self._sources.values()))
        variables: dict[str, Any] = {**self._tokens, **options, "chat_template": _FIXED_DATE + source}
        try:
            texts = self._render_jinja([messages], tools or None, **variables)[0]
            texts[0].encode()
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRecord(f"the chat template refuses it: {' '.join(str(error).split())[:200].rstrip('.')}") from None
        return str(texts[0])


def uses_tools(conversation: Conversation) -> bool:
    messages = conversation.messages
    return bool(conversation.tools) or any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def _is_trained(message: Message) -> bool:
    is_empty = not message["content"].strip() and "tool_calls" not in message
    return message["role"] == "assistant" and message.get("weight", 1) == 1 and not is_empty


def _with_tools_as_text(messages: list[Message], tools: list[Any]) -> list[Message]:
    """Lists the tools in the system prompt, and puts calls and results in tags. A result comes from the user."""
    written: list[Message] = []
    for message in messages:
        calls = [_tagged("tool_call", call["function"]) for call in message.get("tool_calls", ())]
        message = {key: value for key, value in message.items() if key != "tool_calls"}
        message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
            if written and written[-1]["role"] == "user":  # Many templates want the roles to alternate.
                message["content"] = f"{written.pop()['content']}\n{message['content']}"
        written.append(message)
    if not tools:
        return written
    system = written.pop(0)["content"] if written[0]["role"] == "system" else ""
    return [{"role": "system", "content": "\n\n".join(filter(None, [system, _tagged("tools", tools)]))}, *written]


def _tagged(tag: str, value: Any) -> str:
    return f"<{tag}>\n{json.dumps(value, ensure_ascii=False, default=str)}\n</{tag}>"
