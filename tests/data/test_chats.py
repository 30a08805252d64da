"""Chats and preferences: their layouts, their templates, and which of their tokens are trained."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raytrain
from raytrain.data.arrays import lengths_of, ragged
from raytrain.data.batches.ragged import Collation
from tests.support.finetuning import CHAT, CHATML, DPO, chatml_labels, dialogue, prepared, write_rows, write_tokenizer
from tests.support.runs import cli, shared_data

ASKED = "<|im_start|>user\nWho?<|im_end|>\n<|im_start|>assistant\n"
ONE = {"messages": dialogue("Who?", "The cat.")}
# It drops the reasoning of every turn but the last, as Qwen3's does.
FORGETFUL = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
WITH_TOOLS = "{{ tools | tojson if tools else '' }}" + CHATML.replace(
    "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"
)


@pytest.fixture(autouse=True)
def _tokenizer(workspace):
    write_tokenizer()


def shown(rows, *overrides, config=CHAT, prefix=""):
    """Each prepared row's text, with its trained tokens in brackets."""
    name = rows if isinstance(rows, str) else write_rows("rows.jsonl", rows)
    _, schema, columns = prepared(config, {"data.train": name, "data.valid_fraction": 0}, *overrides)
    texts = []
    for tokens, trained in zip(columns[f"{prefix}tokens"], columns[f"{prefix}trained"], strict=True):
        parts = np.split(tokens, np.flatnonzero(np.diff(trained)) + 1)
        decoded = [schema.tokenizer.decode(part.tolist()) for part in parts]
        texts.append("".join(f"[{text}]" if index % 2 else text for index, text in enumerate(decoded)))
    return texts


def sharegpt(*texts):
    return [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]


def test_every_layout_gives_the_same_row():
    parts = [{"role": "user", "content": [{"type": "text", "text": "Who?"}]}, ONE["messages"][1]]
    rows = [
        ONE,
        {"messages": parts, "tools": None},
        {"conversations": sharegpt("Who?", "The cat."), "system": "", "tools": "[]"},
        {"instruction": "Who?", "input": "", "output": "The cat."},
        {"Instruction": "Who?", "context": None, "response": "The cat.", "category": "pets"},
        {"prompt": "Who?", "completion": "The cat."},
        {"prompt": ONE["messages"][:1], "completion": ONE["messages"][1:]},
        {"question": "Who?", "answer": "The cat."},
        {"input": "Who?", "output": "The cat."},
    ]
    assert shown(rows) == [f"{ASKED}[The cat.<|im_end|>]\n"] * len(rows)


def test_messages_in_a_csvs_cell_are_messages_and_an_answer_that_looks_like_some_stays_text():
    row = {"prompt": json.dumps(ONE["messages"][:1]), "completion": json.dumps(ONE["messages"][1:])}
    pd.DataFrame([row]).to_csv("a.csv", index=False)
    assert shown("a.csv") == shown([ONE])
    assert shown([row | {"prompt": "Who?"}]) == [f"{ASKED}[{row['completion']}<|im_end|>]\n"]


def test_an_instruction_gets_its_system_prompt_history_and_input():
    row = {"system": "Be brief.", "history": [["A?", "B."]], "instruction": "Who?", "input": "Pets.", "output": 7}
    text = shown([row])[0].replace("<|im_start|>", "").replace("<|im_end|>", "|")
    assert text == "system\nBe brief.|\nuser\nA?|\nassistant\n[B.|]\nuser\nWho?\n\nPets.|\nassistant\n[7|]\n"


def test_every_file_format_gives_the_same_data():
    call = {"id": "a", "type": "function", "function": {"name": "find", "arguments": '{"pet": "cat"}'}}
    calling = [*dialogue("Find it."), {"role": "assistant", "content": None, "tool_calls": [call]}]
    rows = [{"messages": dialogue('He said "hi",\nand left.', "Café ☕")}, {"messages": calling}, ONE]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, "a.parquet")
    pyarrow.feather.write_feather(table, "a.arrow")
    Path("a.json").write_text(json.dumps(rows, indent=1))
    pd.DataFrame(rows).to_csv("python.csv")
    pd.DataFrame({"messages": [json.dumps(row["messages"]) for row in rows]}).to_csv("json.csv.gz", index=False)
    expected = shown(rows)
    for name in ("a.parquet", "a.arrow", "a.json", "python.csv", "json.csv.gz"):
        assert shown(name) == expected, name


@given(st.lists(st.text("cat dog\n.é☕", min_size=1).map(lambda text: f"a{text}"), min_size=2, max_size=6))
def test_the_ids_are_transformers_own_and_the_assistants_turns_are_trained_with_their_end(texts):
    import transformers

    messages = dialogue(*texts[: len(texts) // 2 * 2])
    ids, labels = chatml_labels(transformers.AutoTokenizer.from_pretrained("tiny"), messages)
    _, _, rows = prepared(CHAT, {"data.train": write_rows("a.jsonl", [{"messages": messages}])})
    assert rows["tokens"][0].tolist() == ids[0].tolist()
    assert rows["trained"][0].tolist() == (labels[0] != -100).tolist()


def test_only_a_completion_and_turns_of_weight_1_are_trained():
    turns = dialogue("A", "B", "C", "D")
    weighted = [*turns[:3], turns[3] | {"weight": 0}]
    first, second = shown([{"prompt": turns[:3], "completion": turns[3:]}, {"messages": weighted}])
    assert (first.count("["), second.count("[")) == (1, 1)
    assert "[D<|im_end|>]" in first
    assert "[B<|im_end|>]" in second


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}INST {{ m.content }} END"
            "{% else %}{% generation %} {{ m.content }}{{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}",
            "<s>INST A END[ B</s>]INST C END[ D</s>]",
        ),
        (  # As Phi-3's, it closes a finished text with a second end token.
            "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>\n{% endfor %}"
            "{{ '<|im_start|>' if add_generation_prompt else eos_token }}",
            "<|im_start|>A<|im_end|>\n<|im_start|>[B<|im_end|>]\n<|im_start|>C<|im_end|>\n<|im_start|>[D<|im_end|>]\n</s>",
        ),
        (  # As GLM's, it ends a turn only by beginning the next.
            "{% for m in messages %}{{ '<s>' if m.role == 'user' else '<pad>' }}{{ m.content }}{% endfor %}"
            "{{ '<pad>' if add_generation_prompt }}",
            "<s>A<pad>[B<s>]C<pad>[D<s>]",
        ),
        (
            CHATML.replace("m.content", "m.content[0].text"),
            "".join(
                f"<|im_start|>user\n{a}<|im_end|>\n<|im_start|>assistant\n[{b}<|im_end|>]\n" for a, b in ("AB", "CD")
            ),
        ),
        (  # As Cohere's, it has another special token before the one at which the model stops.
            "{% for m in messages %}<s>{{ m.content }}<pad></s>{% endfor %}{{ '<s>' if add_generation_prompt }}",
            "<s>A<pad></s><s>[B<pad></s>]<s>C<pad></s><s>[D<pad></s>]",
        ),
        (None, "<s>User:\nA\nAssistant:\n[B</s>]\nUser:\nC\nAssistant:\n[D</s>]\n"),
    ],
)
def test_each_turn_ends_with_one_trained_end_token_in_any_template(template, expected):
    write_tokenizer(template=template)
    assert shown([{"messages": dialogue("A", "B", "C", "D")}]) == [expected]


def test_a_turn_that_the_template_rewrites_later_is_trained_as_it_was_first_written(capsys):
    write_tokenizer(template=FORGETFUL)
    first, second = shown([{"messages": dialogue("A", "x</think>B", "C", "y</think>D")}])
    assert first.endswith("assistant\n[x</think>B<|im_end|>]\n")
    assert "assistant\nB<|im_end|>" in second
    assert second.endswith("assistant\n[y</think>D<|im_end|>]\n")
    assert "split by turn" in capsys.readouterr().err


def test_an_answer_follows_the_prompt_that_the_model_will_see_where_the_template_moves_the_system_prompt():
    user = "INST {{ messages[0].content + ' ' if loop.last }}{{ m.content }} END"
    turn = "{% if m.role == 'user' %}" + user + "{% elif m.role == 'assistant' %} {{ m.content }}</s>{% endif %}"
    write_tokenizer(template="{% for m in messages %}" + turn + "{% endfor %}")
    texts = shown([{"system": "Brief.", "messages": dialogue("A", "B", "C", "D")}])
    assert texts == ["INST Brief. A END[ B</s>]", "INST A END B</s>INST Brief. C END[ D</s>]"]


def test_a_template_that_writes_the_date_gives_the_same_rows_on_any_day():
    write_tokenizer(template="{{ strftime_now('%Y-%m-%d') }}" + CHATML)
    assert shown([ONE])[0].startswith("2025-01-01")


def test_plain_completions_stay_plain_without_a_template_and_a_rendered_prompt_is_not_rendered_again():
    assert shown([{"prompt": ASKED, "completion": "It.<|im_end|>\n"}]) == [f"{ASKED}[It.<|im_end|>]\n"]
    row = {"prompt": "It is th", "completion": "e cat"}
    assert shown([row], "data.chat_template=none") == ["<s>It is[ the cat</s>]"]  # One token spans the boundary.
    write_tokenizer(template=None)
    assert shown([row]) == ["<s>It is[ the cat</s>]"]


def test_a_template_from_a_file_is_read_again_when_it_changes():
    for name in ("Ann", "Robert"):
        Path("mine.jinja").write_text(name + CHATML)
        assert shown([ONE], "data.chat_template=mine.jinja")[0].startswith(f"{name}<|im_start|>")


def test_tools_reach_a_template_that_takes_them_and_are_written_out_for_one_that_does_not():
    call = {"from": "function_call", "value": '{"name": "find", "arguments": {"pet": "cat"}}'}
    turns = [*sharegpt("Who?"), call, {"from": "observation", "value": "Tom"}, {"from": "gpt", "value": "Tom."}]
    row = {"conversations": turns, "tools": '[{"name": "find"}]'}
    (written,) = shown([row])
    assert '<tools>\n[{"type": "function", "function": {"name": "find"}}]' in written
    assert '[<tool_call>\n{"name": "find", "arguments": {"pet": "cat"}}\n</tool_call><|im_end|>]' in written
    assert "user\n<tool_response>\nTom\n</tool_response>" in written
    write_tokenizer(template=WITH_TOOLS)
    assert '[{"pet": "cat"}<|im_end|>]\n<|im_start|>tool\nTom<|im_end|>' in shown([row])[0]


def test_a_system_prompt_joins_the_first_turn_where_the_template_refuses_one():
    write_tokenizer(template="{{ raise_exception('No system.') if messages[0].role == 'system' }}" + CHATML)
    assert shown([{**ONE, "system": "Be brief."}]) == [
        ASKED.replace("Who", "Be brief.\n\nWho") + "[The cat.<|im_end|>]\n"
    ]


def test_prepare_shows_an_example_and_counts_the_rows_that_were_cut_or_had_nothing_to_train_on():
    long = "cat " * 40
    chats = [dialogue("Who?", "The cat."), dialogue("Who?", long), dialogue(long, "Yes."), dialogue("Who?")]
    write_rows("a.jsonl", [{"messages": messages} for messages in [*chats, dialogue("Who?", " ")]])
    result = cli("prepare", "chat-lora", "model.name=tiny", "data.train=a.jsonl", "task.window=30")
    assert "2 examples" in result.stdout
    assert "1 cut, 3 nothing to train on" in result.stdout
    assert f"{ASKED}⟦The cat.<|im_end|>⟧" in result.stdout


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"messages": [{"role": "narrator", "content": "A"}]}, "message 1 has the role 'narrator'"),
        ({"messages": [*dialogue("A"), {"role": "assistant"}]}, "message 2 has no content"),
        ({"prompt": None, "completion": "B"}, "its prompt is null"),
        ({"instruction": None, "input": "", "output": "B"}, "its instruction is null"),
        ({"messages": "hello"}, "its conversation is not a list of messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "a part that is not text"),
        ({"messages": dialogue("A", "\ud83d")}, "half of a surrogate pair"),
        ({"conversations": [{"from": "function_call", "value": "{oops"}]}, "a tool call that is not JSON"),
        ({"messages": dialogue("refuse", "B")}, "the chat template refuses it: Not that"),
        ({"text": "A"}, "it has the columns text, and a chat needs messages"),
        ({"prompt": "A", "chosen": "B", "rejected": "C"}, "which is for dpo-lora"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line_or_skipped_on_request(row, problem):
    write_tokenizer(template="{{ raise_exception('Not that.') if messages[0].content == 'refuse' }}" + CHATML)
    with pytest.raises(raytrain.InputError, match=f"rows.jsonl:2: .*{problem}.*data.bad_records=skip"):
        shown([ONE, row, ONE])
    assert len(shown([ONE, row, ONE], "data.bad_records=skip")) == 2


def test_a_prompt_may_be_empty_or_stand_only_in_the_input_and_a_row_of_nulls_is_left_out():
    rows = [{"prompt": "", "completion": "B"}, {"instruction": None, "input": "Who?", "output": "B"}]
    assert shown([*rows, {"prompt": None, "completion": None}]) == [
        ASKED.replace("Who?", "") + "[B<|im_end|>]\n",
        ASKED + "[B<|im_end|>]\n",
    ]


@pytest.mark.parametrize(("file", "text"), [("a.jsonl", ""), ("a.json", "[]"), ("a.csv", "prompt,completion\n")])
def test_a_file_without_rows_is_not_blamed_on_the_window(file, text):
    Path(file).write_text(text)
    with pytest.raises(raytrain.InputError, match=f"has no row that can be read, in .*{file}"):
        shown(file)


def test_a_bad_item_of_an_indented_json_array_is_named_by_its_line():
    Path("a.json").write_text(json.dumps([{"prompt": "A", "completion": "B"}, {"prompt": "A"}], indent=1))
    with pytest.raises(raytrain.InputError, match=r"a\.json:6: "):
        shown("a.json")


def test_answers_to_one_prompt_stay_on_one_side_of_the_hold_out_and_shards_do_not_change_the_data():
    rows = [{"prompt": f"cat {number % 20}", "completion": "dog " * (1 + number // 20)} for number in range(80)]
    settings = {"data.train": write_rows("a.jsonl", rows), "data.valid_fraction": 0.2}
    summary, schema, valid = prepared(CHAT, settings, split="valid")
    prompts = {schema.tokenizer.decode(tokens.tolist()).partition("<|im_end|>")[0] for tokens in valid["tokens"]}
    assert (len(valid["tokens"]), len(prompts)) == (16, 4)
    small, _, again = prepared(CHAT, settings, "data.shard_mb=0.0002", "data.dir=small", split="valid")
    assert len(list(Path(small["dir"]).glob("train-*"))) > 3
    assert small["fingerprint"] == summary["fingerprint"]
    assert list(map(list, again["tokens"])) == list(map(list, valid["tokens"]))


def test_every_layout_of_preferences_gives_the_same_pair():
    good, bad = (dialogue("Who?", answer) for answer in ("The cat.", "No."))
    rows = [
        {"prompt": "Who?", "chosen": "The cat.", "rejected": "No."},
        {"prompt": good[:1], "chosen": good[1:], "rejected": bad[1:]},
        {"chosen": good, "rejected": bad},
        {"prompt": "Who?", "chosen": good, "rejected": bad, "messages": good},
        {"conversations": sharegpt("Who?"), "chosen": sharegpt("", "The cat.")[1], "rejected": sharegpt("", "No.")[1]},
        {"input": {"messages": good[:1]}, "preferred_output": good[1:], "non_preferred_output": bad[1:]},
    ]
    assert shown(rows, config=DPO, prefix="chosen_") == [f"{ASKED}[The cat.<|im_end|>]\n"] * len(rows)
    assert shown(rows, config=DPO, prefix="rejected_") == [f"{ASKED}[No.<|im_end|>]\n"] * len(rows)


def test_a_preference_trains_only_where_its_sides_part_and_is_left_out_if_they_do_not():
    whole = {"chosen": "The cat is here", "rejected": "The cat is hiding"}
    same = {"prompt": "A", "chosen": "B", "rejected": "B"}
    assert shown([whole, same], "data.chat_template=none", config=DPO, prefix="chosen_") == ["<s>The cat is[ here</s>]"]
    later = {"chosen": dialogue("A", "B", "C", "D"), "rejected": dialogue("A", "B", "C", "E")}
    assert shown([later], config=DPO, prefix="rejected_")[0].count("[") == 1


@pytest.mark.parametrize(
    ("config", "name", "rows"),
    [
        (CHAT, "dolly-3000.jsonl.gz", 3000),
        (CHAT, "messages-kto-mix.jsonl.gz", 297),
        (CHAT, "sharegpt-glaive-tools.jsonl.gz", 285),
        (DPO, "preference-dpo-en.jsonl.gz", 297),
    ],
)
def test_every_row_of_a_published_file_is_accounted_for(config, name, rows):
    splits = raytrain.prepare(config, {"data.train": str(shared_data(f"finetune/{name}"))})["splits"]
    assert splits["train"]["examples"] + splits["train"]["nothing_to_train_on"] + splits["valid"]["examples"] == rows


@given(st.lists(st.integers(1, 500), min_size=1, max_size=16), st.booleans())
def test_ordering_a_batch_keeps_its_rows_and_evens_out_packed_halves(lengths, packs):
    rows = {"tokens": ragged(map(np.zeros, lengths))}
    order = Collation(None, 500, packs).order(rows)
    assert sorted(order) == list(range(len(lengths)))
    ordered = lengths_of(rows["tokens"][order])
    if packs:
        first, second = np.array_split(ordered, 2)
        assert abs(first.sum() - second.sum()) <= max(lengths)
    else:
        assert ordered.tolist() == sorted(lengths, reverse=True)


def test_a_long_row_counts_for_its_attention_too():
    rows = {"tokens": ragged(map(np.zeros, [400, 300, 200, 150, 20, 10, 5, 1]))}
    first_half = Collation(None, 500, True, costly_length=100).order(rows)[:4]
    assert sorted(lengths_of(rows["tokens"][first_half])) == [5, 10, 20, 400]
