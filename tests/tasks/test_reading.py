import json
from collections import Counter
from pathlib import Path

import pytest
import torch

import raytrain
from raytrain.tasks.reading import draw
from tests.support.pretrained import write_language_model
from tests.support.runs import ROTARY, TRANSFORMER, cli, train

pytestmark = pytest.mark.usefixtures("corpus")
MODELS = {
    "lstm": {},
    "qrnn": {"model.kind": "qrnn", "model.embedding": 8},
    "transformer": TRANSFORMER,
    "rotary": ROTARY,
    "huggingface": {"model.kind": "huggingface", "model.name": "tiny-gpt"},
    "own": {"model.kind": "tests.support.toys:Bigram"},
}


def plain_log_probabilities(model, ids):
    output = model(torch.tensor([ids]))
    return (output[0] if isinstance(output, tuple) else getattr(output, "logits", output))[0].log_softmax(1).detach()


@pytest.mark.parametrize("kind", MODELS)
def test_a_state_gives_what_reading_the_whole_context_gives_and_can_be_continued_twice(kind):
    if kind == "huggingface":
        write_language_model()
    train(MODELS[kind], "train.steps=3")
    reader = raytrain.load_language_model("run", trust=True)
    ids = [reader.tokenizer.end, *torch.randint(13, (30,), generator=torch.Generator().manual_seed(0)).tolist()]
    state, start, expected = reader.read(), 0, []
    for length in range(1, len(ids)):
        if length - start > reader.context and kind not in ("lstm", "qrnn"):
            start += reader.context // 2
        expected.append(plain_log_probabilities(reader.model, ids[start:length])[-1])
        torch.testing.assert_close(state.log_probabilities, expected[-1])
        reader.read([3], state)
        state = reader.read(ids[length : length + 1], state)
    scores = [score for _, score in reader.token_scores(ids[1:])]
    assert scores == pytest.approx([row[index].item() for row, index in zip(expected, ids[1:], strict=True)], abs=1e-5)


@pytest.mark.parametrize("kind", ["lstm", "transformer"])
def test_generating_reads_each_token_about_once(kind):
    train(MODELS[kind], "train.steps=1", "task.window=32")
    reader, fed = raytrain.load_language_model("run"), []
    reader.model.embedding.register_forward_hook(lambda _, tokens, __: fed.append(tokens[0].numel()))
    reader.generate("", 200)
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
def test_tokens_are_drawn_with_the_right_chances(options, shares):
    torch.manual_seed(0)
    counts = Counter(draw(torch.tensor([0.05, 0.15, 0.3, 0.5]).log(), *options) for _ in range(2000))
    assert [counts[index] / 2000 for index in (3, 2, 1, 0)] == pytest.approx(shares, abs=0.03)
    assert len(counts) == sum(map(bool, shares))


def test_lines_are_scored_alone_and_after_a_context():
    train()
    Path("lines.txt").write_bytes("the cat sat here\r\n\r\nhere sat cat the".encode("utf-16"))
    lines = json.loads(cli("score", "run", "lines.txt", "--tokens", "--json").stdout)["lines"]
    reader = raytrain.load_language_model("run")
    ids = reader.encode("\n".join(["the", "the cat sat here", ""]))[1:]
    expected = plain_log_probabilities(reader.model, ids[:-1])[range(5), ids[1:]].tolist()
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


def test_training_backwards_is_training_on_the_reversed_file():
    for name in ("train", "valid", "test"):
        lines = Path(f"{name}.txt").read_text().splitlines()[::-1]
        Path(f"{name}-reversed.txt").write_text("\n".join(" ".join(line.split()[::-1]) for line in lines))
    plain = train({f"data.{name}": f"{name}-reversed.txt" for name in ("train", "valid", "test")}, "run.dir=plain")
    backwards = train("task.reverse=true")
    assert (backwards.weights_sha256, backwards.metrics["test/loss"]) == (
        plain.weights_sha256,
        plain.metrics["test/loss"],
    )
    assert (
        raytrain.generate("run", "sat here", tokens=2).split()
        == raytrain.generate("plain", "here sat", tokens=2).split()[::-1]
    )
    assert (
        raytrain.score("run", ["the cat"])[0]["log_probability"]
        == raytrain.score("plain", ["cat the"])[0]["log_probability"]
    )
