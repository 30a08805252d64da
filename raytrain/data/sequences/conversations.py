"""Reads conversations from rows in the usual layouts: messages, ShareGPT, Alpaca, and prompts with completions."""

import ast
import bisect
import contextlib
import functools
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raytrain.data.files.records.formats import find_column
from raytrain.data.sequences.rows import as_text
from raytrain.data.text.documents import BadRecord, column_list

Message = dict[str, Any]
"""A `role` and its `content`, and perhaps more, as transformers' chat templates take it."""

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
_DIALOGUES = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "input")
_CONTEXTS = ("input", "context")
_ANSWERS = ("completion", "output", "response", "answer")
_CHOSEN = ("chosen", "preferred_output")
_REJECTED = ("rejected", "non_preferred_output")
_SYSTEM = ("system", "system_prompt")


class Conversation(NamedTuple):
    """This is one dialogue. Its assistant's turns are trained on, from the message `first_trained` on."""

    messages: list[Message]
    tools: list[Any]
    first_trained: int = 0
    is_plain: bool = False
    """Whether the row gave only a prompt and a completion, which also make sense without a template."""


def read_conversation(row: Mapping[str, Any]) -> Conversation:
    if _has(row, _DIALOGUES):
        messages = _opening(row, _dialogue(_cell(row, _DIALOGUES)))
        if _has(row, _CHOSEN) and messages[-1]["role"] != "assistant":
            raise _wrong_columns(row)
        return Conversation(messages, _tools(row))
    if not _has(row, _PROMPTS) or not _has(row, _ANSWERS):
        raise _wrong_columns(row)
    return _answered(row, _prompt(row), _turns(_cell(row, _ANSWERS), "assistant"))


def read_preference(row: Mapping[str, Any]) -> tuple[Conversation, Conversation]:
    """Returns the chosen and the rejected conversation, each trained on from where the two part."""
    if not _has(row, _CHOSEN) or not _has(row, _REJECTED):
        raise BadRecord(f"it needs the columns chosen and rejected, and has {column_list(row)}")
    if isinstance(request := _structured(_cell(row, ("input",))), dict) and "messages" in request:
        row = {**row, **request}
    chosen, rejected = (_turns(_cell(row, names), "assistant") for names in (_CHOSEN, _REJECTED))
    if chosen[0]["role"] != "assistant":
        shared = shared_length(chosen[:-1], rejected[:-1])
        if not shared:
            raise BadRecord("its chosen and rejected dialogues do not begin with the same prompt")
        prompt = _opening(row, chosen[:shared])
        return _answered(row, prompt, chosen[shared:]), _answered(row, prompt, rejected[shared:])
    if _has(row, _DIALOGUES):
        prompt = _opening(row, _dialogue(_cell(row, _DIALOGUES)))
    elif _has(row, _PROMPTS):
        prompt = _prompt(row)
    else:
        return _parted(chosen[0]["content"], rejected[0]["content"])
    return _answered(row, prompt, chosen), _answered(row, prompt, rejected)


def with_messages_parsed(row: Mapping[str, Any]) -> dict[str, Any]:
    """Parses the cells of a CSV that hold messages. In the other formats, a text that looks like some stays a text."""
    parsed = {name: _structured(cell) for name, cell in row.items()}
    return {name: value if _are_messages(value) else row[name] for name, value in parsed.items()}


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Counts the items that two sequences begin with alike."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def _parted(chosen: str, rejected: str) -> tuple[Conversation, Conversation]:
    """Takes the words that two whole texts begin with for their prompt."""
    prompt = chosen[: shared_length(chosen, rejected)].rpartition(" ")[0]
    if not prompt.strip():
        raise BadRecord("it has no prompt, and its chosen and rejected texts do not begin alike")
    first, second = (
        _answered({"prompt": prompt}, _turns(prompt, "user"), _turns(text.removeprefix(prompt), "assistant"))
        for text in (chosen, rejected)
    )
    return first, second


def _answered(row: Mapping[str, Any], prompt: list[Message], answer: list[Message]) -> Conversation:
    given = _cell(row, ("prompt",))
    is_plain = isinstance(given, str) and prompt == [{"role": "user", "content": given}] and len(answer) == 1
    # Alpaca's history is trained on too, as any dialogue's earlier turns are.
    first_trained = 0 if _cell(row, ("history",)) and not _has(row, _CHOSEN) else len(prompt)
    return Conversation([*prompt, *answer], _tools(row), first_trained, is_plain)


def _prompt(row: Mapping[str, Any]) -> list[Message]:
    """Joins an instruction and its input, after the row's system prompt and history."""
    column = str(_column(tuple(row), _PROMPTS))
    messages = _turns(row[column], "user")
    has_context = _column(tuple(row), _CONTEXTS) != column
    if has_context and (context := as_text(_cell(row, _CONTEXTS), "its input")).strip():
        messages[-1]["content"] = "\n\n".join(filter(None, [messages[-1]["content"], context]))
    # An empty text may be meant, as for open-ended completions. A row without any value is only counted.
    if row[column] is None and not messages[-1]["content"] and any(row.values()):
        raise BadRecord(f"its {column} is null")
    history = _structured(_cell(row, ("history",))) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRecord("its history is not a list of [instruction, output] pairs")
    earlier = [turn for asked, said in history for turn in (*_turns(asked, "user"), *_turns(said, "assistant"))]
    return _opening(row, earlier + messages)


def _opening(row: Mapping[str, Any], messages: list[Message]) -> list[Message]:
    system = as_text(_cell(row, _SYSTEM), "its system prompt")
    if system.strip() and messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    return messages


def _turns(cell: Any, role: str) -> list[Message]:
    """Reads a cell that holds messages, one message, or the text of a message from `role`."""
    if isinstance(cell, list) or _are_messages(cell):
        return _dialogue(_listed(cell))
    return [{"role": role, "content": as_text(cell, f"the {role}'s turn")}]


def _are_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and (first.keys() >= {"role", "content"} or first.keys() >= {"from", "value"})


def _dialogue(cell: Any) -> list[Message]:
    turns = _structured(cell)
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise BadRecord("its conversation is not a list of messages, each with a role and a content")
    return [_message(turn, f"message {number}") for number, turn in enumerate(turns, 1)]


def _message(turn: dict[str, Any], name: str) -> Message:
    message = {key: value for key, value in turn.items() if value is not None}
    speaker = str(message.pop("role", message.pop("from", ""))).strip().lower()
    if speaker not in _ROLES:
        raise BadRecord(f"{name} has the role {speaker!r:.40}, which is not system, user, assistant or tool")
    content = message.pop("content", message.pop("value", None))
    calls = message.pop("tool_calls", message.pop("function_call", None))
    if speaker == "function_call":
        calls = content
        content = None
    if calls:
        message["tool_calls"] = [_tool_call(call, name) for call in _listed(calls)]
    elif content is None:
        raise BadRecord(f"{name} has no content")
    if message.get("weight", 1) not in (0, 1):
        raise BadRecord(f"{name} has the weight {message['weight']!r:.20}, which is neither 0 nor 1")
    if isinstance(content, list):
        content = "".join(_part(part, name) for part in content)
    elif isinstance(content, dict) and _ROLES[speaker] == "tool":
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {**message, "role": _ROLES[speaker], "content": as_text(content, name)}


def _part(part: Any, name: str) -> str:
    if not isinstance(part, dict) or part.get("text") is None:
        raise BadRecord(f"{name} has a part that is not text, such as an image")
    return as_text(part["text"], name)


def _tool_call(call: Any, name: str) -> dict[str, Any]:
    """Gives a call the form that chat templates take, in which the arguments are a mapping and not JSON."""
    function = call.get("function", call) if isinstance(call, dict) else None
    arguments = _structured(function.get("arguments") or {}) if isinstance(function, dict) else None
    if not isinstance(function, dict) or not function.get("name") or not isinstance(arguments, dict):
        raise BadRecord(f"{name} has a tool call that is not JSON with a name and arguments")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tools(row: Mapping[str, Any]) -> list[Any]:
    tools = _listed(_cell(row, ("tools", "functions")) or [])
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRecord("its tools are not a JSON list of functions")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _listed(cell: Any) -> list[Any]:
    value = _structured(cell)
    return value if isinstance(value, list) else [value]


def _structured(cell: Any) -> Any:
    """Parses a list or a mapping that was saved as text: as JSON, or as pandas writes it to a CSV."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            unparsable = contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
            with unparsable, warnings.catch_warnings(action="ignore"):
                return parse(cell.strip())
    return cell


@functools.lru_cache(1024)
def _column(columns: tuple[str, ...], names: tuple[str, ...]) -> str | None:
    return next(filter(None, (find_column(name, columns) for name in names)), None)


def _has(row: Mapping[str, Any], names: tuple[str, ...]) -> bool:
    return _column(tuple(row), names) is not None


def _cell(row: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    """Returns the value under the first of these names that the row has, or else None."""
    column = _column(tuple(row), names)
    return row[column] if column else None


def _wrong_columns(row: Mapping[str, Any]) -> BadRecord:
    if _has(row, _CHOSEN):
        return BadRecord("it has a chosen and a rejected answer, which is for dpo-lora, or data.kind=preferences")
    return BadRecord(
        f"it has the columns {column_list(row)}, and a chat needs messages, conversations, instruction and output, "
        "or prompt and completion"
    )
