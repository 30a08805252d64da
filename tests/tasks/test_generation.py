import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

import raytrain
from raytrain.data.text.tokenizers.base import Document
from raytrain.tasks.generation import sample_token
from tests.support.pretrained import write_language_model, write_tokenizer
from tests.support.runs import LLAMA, ROTARY, TRANSFORMER, cli, train

pytestmark = pytest.mark.usefixtures("corpus")
MODELS = {
    "lstm": {},
    "qrnn": {"model.kind": "qrnn", "model.embedding": 8},
    "transformer": TRANSFORMER,
    "rotary": ROTARY,
    "grouped": LLAMA,
    "huggingface": {"model.kind": "huggingface", "model.name": "tiny-gpt"},
    "own": {"model.kind": "tests.support.toys:Bigram"},
}


def plain_log_probabilities(model, ids):
    output = model(torch.tensor([ids]))
    logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
    return logits[0].log_softmax(1).detach()


@pytest.mark.parametrize("kind", MODELS)
def test_a_state_gives_what_reading_the_whole_context_gives_and_can_be_continued_twice(kind):
    if kind == "huggingface":
        write_language_model()
    train(MODELS[kind], "train.steps=3")
    language_model = raytrain.load_language_model("run", trust=True)
    ids = [language_model.tokenizer.end, *torch.randint(13, (30,), generator=torch.Generator().manual_seed(0)).tolist()]
    state = language_model.read()
    start = 0
    expected = []
    for length in range(1, len(ids)):
        if length - start > language_model.context and kind not in ("lstm", "qrnn"):
            start += language_model.context // 2
        expected.append(plain_log_probabilities(language_model.model, ids[start:length])[-1])
        torch.testing.assert_close(state.log_probabilities, expected[-1])
        language_model.read([3], state)
        state = language_model.read(ids[length : length + 1], state)
    scores = [score for _, score in language_model.token_scores(ids[1:])]
    assert scores == pytest.approx([row[index].item() for row, index in zip(expected, ids[1:], strict=True)], abs=1e-5)


@pytest.mark.parametrize("kind", ["lstm", "transformer"])
def test_generating_reads_each_token_about_once(kind):
    train(MODELS[kind], "train.steps=1", "task.window=32")
    language_model = raytrain.load_language_model("run")
    fed = []
    language_model.model.embedding.register_forward_hook(lambda _, tokens, __: fed.append(tokens[0].numel()))
    language_model.generate("", 200)
    assert 200 <= sum(fed) <= 2 * 200


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ((1, None, 0.75), [0.625, 0.375, 0, 0]),
        ((1, 3, None), [10 / 19, 6 / 19, 3 / 19, 0]),
        ((1, 2, 0.6), [1, 0, 0, 0]),
        ((0.5, None, None), [100 / 146, 36 / 146, 9 / 146, 1 / 146]),
        ((0, None, None), [1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(options, shares):
    torch.manual_seed(0)
    counts = Counter(sample_token(torch.tensor([0.05, 0.15, 0.3, 0.5]).log(), *options) for _ in range(2000))
    assert [counts[index] / 2000 for index in (3, 2, 1, 0)] == pytest.approx(shares, abs=0.03)
    assert len(counts) == len(shares) - shares.count(0)


def test_lines_are_scored_alone_and_after_a_context():
    train()
    Path("lines.txt").write_bytes("the cat sat here\r\n\r\nhere sat cat the".encode("utf-8-sig"))
    lines = json.loads(cli("score", "run", "lines.txt", "--tokens", "--json").stdout)["lines"]
    language_model = raytrain.load_language_model("run")
    ids = language_model.encode("\n".join(["the", "the cat sat here", ""]))[1:]
    expected = plain_log_probabilities(language_model.model, ids[:-1])[range(5), ids[1:]].tolist()
    assert [token["log_probability"] for token in lines[0]["tokens"]] == pytest.approx(expected, abs=1e-5)
    assert [(line["text"], line["count"]) for line in lines] == [
        ("the cat sat here", 5),
        ("", 1),
        ("here sat cat the", 5),
    ]
    assert lines[0]["log_probability"] > lines[2]["log_probability"]
    (rest,) = raytrain.score("run", ["sat here"], context="the", contexts=["cat"], end=False)
    assert rest["log_probability"] == pytest.approx(sum(expected[2:4]), abs=1e-5)
    with pytest.raises(raytrain.InputError, match="3 lines and 1 contexts"):
        raytrain.score("run", "lines.txt", contexts=["a"])


def test_lines_in_another_encoding_are_refused_with_the_option_that_reads_them():
    Path("lines.txt").write_bytes("café".encode("cp1252"))
    with pytest.raises(raytrain.InputError, match="0xe9 is not utf-8 text. Set --encoding to the file's encoding"):
        raytrain.score("run", "lines.txt")


def test_training_backwards_is_training_on_the_reversed_file():
    for name in ("train", "valid", "test"):
        lines = Path(f"{name}.txt").read_text().splitlines()[::-1]
        Path(f"{name}-reversed.txt").write_text("\n".join(" ".join(line.split()[::-1]) for line in lines))
    plain = train({f"data.{name}": f"{name}-reversed.txt" for name in ("train", "valid", "test")}, "run.dir=plain")
    backwards = train("task.reverse=true")
    assert backwards.weights_sha256 == plain.weights_sha256
    assert backwards.metrics["test/loss"] == plain.metrics["test/loss"]
    assert (
        raytrain.generate("run", "sat here", tokens=2).split()
        == raytrain.generate("plain", "here sat", tokens=2).split()[::-1]
    )
    assert (
        raytrain.score("run", ["the cat"])[0]["log_probability"]
        == raytrain.score("plain", ["cat the"])[0]["log_probability"]
    )


def total_log_probability(language_model, ids, given=0):
    """Returns the log-probability of all but the first `given` tokens of a document."""
    rows = plain_log_probabilities(language_model.model, [language_model.tokenizer.end, *ids[:-1]])
    return rows[range(len(ids)), ids][given:].sum().item()


@pytest.mark.parametrize("spaces", ["byte_level", "metaspace"])
def test_a_line_and_its_contexts_are_tokenized_in_one_piece(spaces):
    inner = write_tokenizer("words", Path("train.txt").read_text().replace("\n", " "), spaces)
    train("data.tokenizer=words", "train.steps=3")
    language_model = raytrain.load_language_model("run")
    context = "the owl hid away\n" * 6 + "the"
    ids = inner.encode(f"{context} cat sat here\n").ids
    given = len(inner.encode(f"{context} cat").ids)
    for own, line in ((" cat", " sat here"), (" cat ", "sat here"), (" cat s", "at here")):
        (scored,) = raytrain.score("run", [line], context=context, contexts=[own])
        assert scored["count"] == len(ids) - given
        assert scored["log_probability"] == pytest.approx(total_log_probability(language_model, ids, given), abs=1e-4)
    in_two = language_model.read("\nthe", language_model.read("the cat"))
    torch.testing.assert_close(in_two.log_probabilities, language_model.read("the cat\nthe").log_probabilities)


def train_on_answers(*overrides):
    Path("answers.csv").write_text("q,a\n" + "sky,blue\n" * 160)
    data = {"data.train": "answers.csv", "data.template": "Q: {q}\nA: {a}"}
    train(data, "model.dropout=0", "model.layers=1", "train.steps=60", "task.window=12", *overrides)


@pytest.mark.parametrize("tokenizer", ["word", "char", "bpe"])
def test_a_record_is_scored_with_its_end_token_and_written_up_to_it(tokenizer):
    train_on_answers({"data.tokenizer": tokenizer, "model.hidden": 24, "train.micro_batch_size": 8})
    language_model = raytrain.load_language_model("run")
    ids = language_model.tokenizer.encode_documents([Document("Q: sky\nA: blue")])["tokens"].tolist()
    assert raytrain.score("run", ["Q: sky\nA: blue"])[0]["log_probability"] == pytest.approx(
        total_log_probability(language_model, ids), 1e-4
    )
    for prompt in ("Q: sky\nA:", "Q: sky\nA: "):
        assert raytrain.generate("run", prompt, temperature=0).split() == ["Q:", "sky", "A:", "blue"]
    assert raytrain.generate("run", "Q: sky\nA:", temperature=0, tokens=40, stop=False).count("Q:") > 1


@pytest.mark.parametrize("tokenizer", ["word", "byte"])
def test_a_line_break_is_the_end_token_where_lines_are_documents(tokenizer):
    train({"data.tokenizer": tokenizer, "data.document": "line", "train.steps": 3})
    language_model = raytrain.load_language_model("run")
    assert language_model.encode("the\n\nowl") == [
        *language_model.encode("the"),
        language_model.tokenizer.end,
        *language_model.encode("owl"),
    ]
    assert language_model.end_tokens == {language_model.tokenizer.end}


def test_running_text_goes_on_past_the_ends_of_its_lines():
    train()
    assert raytrain.generate("run", tokens=30).count("\n") > 1


def test_a_folder_of_records_is_scored_as_records():
    Path("records").mkdir()
    Path("records/a.jsonl").write_text('{"text": "the owl"}\n' * 40)
    train("data.train=records", "data.tokenizer=byte", "train.steps=1")
    shutil.rmtree("records")
    language_model = raytrain.load_language_model("run")
    expected = language_model.token_scores([*b"the", language_model.tokenizer.end])
    assert raytrain.score("run", ["the"])[0]["log_probability"] == pytest.approx(sum(score for _, score in expected))
