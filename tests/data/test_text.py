"""Preparing plain text: lines, encodings, file names, and vocabularies."""

import functools
import gzip
import http.server
import json
import threading
import tracemalloc
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raytrain
from raytrain.data.files.decoding import read_text
from raytrain.data.files.records import segment
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.text.tokenizers.counted import COUNTED, WordTokenizer
from raytrain.storage.location import Location
from tests.support.runs import cli, shared_data, snapshot, train
from tests.support.servers import free_port

TEXT = "le café est là\n\nnaïve words 🙂 here\nthe end\n"


def prepare(content=None, **settings):
    if content is not None:
        Path("text.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return raytrain.prepare({"data": {"train": "text.txt", "valid_fraction": 0, **settings}})


def decoded(summary, split="train"):
    dataset = Dataset.open(Location.of(summary["dir"]))
    rows = dataset.splits[split]
    return dataset.schema.decode(rows.take(np.arange(len(rows)))["tokens"].tolist())


def test_words_end_each_line_with_an_end_token_and_skip_blank_lines(capsys):
    summary = prepare("\n \nb a b\n\n\nc  b\n\n")
    assert decoded(summary) == "b a b\nc b\n"
    assert summary["splits"] == {"train": {"documents": 2, "tokens": 7}}
    assert Dataset.open(Location.of(summary["dir"])).schema.vocabulary == ["b", "<eos>", "a", "c", "<unk>"]
    assert "Skipped 5 blank lines" in capsys.readouterr().err


@pytest.mark.parametrize("settings", [{}, {"part_mb": 1e-5}, {"document": "line"}, {"train": "text.jsonl"}])
def test_blank_lines_can_keep_their_end_tokens(settings):
    lines = [" ", " = Rivers = ", " ", "", " to the sea", " "]
    Path("text.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    Path("text.txt").write_text("\n".join(lines))
    data = {"train": "text.txt", "valid_fraction": 0, "keep_blank_lines": True, **settings}
    summary = raytrain.prepare({"data": data, "cluster.launcher": "local"})
    assert decoded(summary) == "\n= Rivers =\n\n\nto the sea\n\n"
    assert "skipped" not in summary


@pytest.mark.usefixtures("corpus")
@pytest.mark.parametrize(("keep", "count"), [(False, 6), (True, 8)])
def test_new_text_is_read_with_the_blank_lines_that_training_had(keep, count):
    train("train.steps=1", f"data.keep_blank_lines={keep}")
    text = "the cat\n\n \nsat here\n"
    Path("new.txt").write_text(text)
    assert raytrain.evaluate("run", "data.test=new.txt", checkpoint="latest")["count"] == count
    assert len(raytrain.load_language_model("run", "latest").encode(text)) == count
    assert raytrain.evaluate("run", "data.test=new.txt", "data.keep_blank_lines=true")["count"] == 8


def test_characters_read_back_whole_across_shards():
    summary = prepare(TEXT, tokenizer="char", shard_mb=5e-6)
    assert decoded(summary) == TEXT
    assert len(list(Path(summary["dir"]).glob("*.arrow"))) == 9


@pytest.mark.parametrize("tokenizer", ["word", "char"])
@pytest.mark.parametrize(
    ("content", "settings"),
    [
        (TEXT.replace("\n", "\r\n"), {}),
        (TEXT.replace("\n", "\r"), {}),
        (TEXT.rstrip(), {}),
        (TEXT.encode("utf-8-sig"), {}),
        (TEXT.encode("utf-16"), {"encoding": "utf-16"}),
        (TEXT.encode("utf-32"), {"encoding": "utf-32"}),
        (TEXT.encode("utf-16-be"), {"encoding": "utf-16-be"}),
        (TEXT.encode("gb18030"), {"encoding": "gb18030"}),
        (TEXT, {"shard_mb": 1e-5, "dir": "elsewhere"}),
    ],
)
def test_the_same_text_has_one_fingerprint_however_it_is_saved(content, settings, tokenizer):
    clean = prepare(TEXT, tokenizer=tokenizer)["fingerprint"]
    assert prepare(content, tokenizer=tokenizer, **settings)["fingerprint"] == clean


def test_the_locale_does_not_change_the_fingerprint():
    expected = prepare(TEXT)["fingerprint"]
    Path("c.yaml").write_text("data: {train: text.txt, valid_fraction: 0, dir: other}")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert json.loads(cli("prepare", "c.yaml", "--json", variables=ascii_only).stdout)["fingerprint"] == expected


@pytest.mark.parametrize("names", ["my [parts]", "my*/**/*.txt", ["my [parts]/1.txt", "my [parts]/sub/2.txt"]])
def test_folders_globs_and_lists_give_the_files_in_order_without_system_files(names):
    files = {"1.txt": "a b", "sub/2.txt": "c\n", ".DS_Store": "\0", "__MACOSX/1.txt": "x", "Thumbs.db": "\0"}
    for name, content in files.items():
        Path("my [parts]", name).parent.mkdir(exist_ok=True)
        Path("my [parts]", name).write_text(content)
    assert decoded(prepare(train=names)) == "a b\nc\n"


def test_an_edit_of_the_same_length_is_prepared_again_and_an_untouched_file_is_not(capsys):
    assert decoded(prepare("a b\n")) == "a b\n"
    assert decoded(prepare("b a\n")) == "b a\n"
    capsys.readouterr()
    assert decoded(prepare()) == "b a\n"
    assert "Preparing" not in capsys.readouterr().err


def test_the_end_of_the_text_is_held_out_up_to_the_limit():
    text = "".join(f"{digit}\n" for digit in range(10))
    summary = prepare(text, valid_fraction=0.2)
    assert (decoded(summary), decoded(summary, "valid")) == (text[:16], "8\n9\n")
    assert decoded(prepare(valid_fraction=0.2, valid_limit=2), "valid") == "9\n"


def test_a_word_that_training_lacks_becomes_unknown():
    Path("valid.txt").write_text("a new\n")
    assert decoded(prepare("a b\n", valid="valid.txt"), "valid") == "a <unk>\n"


def test_a_large_vocabulary_does_not_wrap_around():
    text = " ".join(f"w{index}" for index in range(70_000)) + "\n"
    assert decoded(prepare(text)) == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fine\ncaf\xe9\n", r"text.txt:2: the byte 0xe9 is not utf-8 text. Set data.encoding"),
        (b"a\n" * 600_000 + b"\xff", r"text.txt:600001: the byte 0xff "),
        ("plain".encode("utf-16-le"), "text.txt:1: the byte 0x00 .*data.encoding .* utf-16"),
        ("plain".encode("utf-16"), "text.txt:1: the byte 0xff .*data.encoding .* utf-16"),
        (gzip.compress(b"text"), "If the file is compressed, end its name in .gz"),
        (b"", "data.train has no text"),
        (b" \n\r\n", "data.train has no text"),
        (b"x" * 3_000_000, "text.txt: A word is over"),
        (None, "data.train finds no file at text.txt"),
    ],
    ids=["latin", "late", "utf-16", "mark", "gzip", "empty", "blank", "word", "absent"],
)
def test_a_bad_file_is_explained_and_nothing_is_written(content, message):
    with pytest.raises(raytrain.InputError, match=message):
        prepare(content)
    assert set(snapshot()) <= {Path("text.txt")}


@given(st.text("ab é\t\r\n🙂", max_size=40), st.integers(1, 7), st.sampled_from(["utf-8", "utf-16"]))
def test_reading_in_pieces_agrees_with_reading_whole(text, size, encoding):
    Path("text.txt").write_bytes(text.encode(encoding))
    pieces = read_text(Path("text.txt"), "text.txt", encoding, size)
    expected = [word for line in text.splitlines() if line.split() for word in [*line.split(), "<eos>"]]
    assert [token for tokens in WordTokenizer.split(pieces) for token in tokens] == expected


def test_memory_does_not_grow_with_one_huge_line(monkeypatch):
    piece = 1 << 18
    monkeypatch.setattr(segment, "read_text", functools.partial(read_text, size=piece))

    def peak(pieces):
        repeats = pieces * piece // 32
        Path("text.txt").write_bytes(b"lengthy-word-one lengthy-word-2 " * repeats)
        tracemalloc.start()
        summary = prepare(shard_mb=1 / 16)
        _, highest = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert summary["splits"]["train"]["tokens"] == 2 * repeats + 1
        return highest

    prepare(TEXT)  # Imports are then not counted.
    assert peak(4) * 1.2 > peak(16)


def test_text_is_read_from_a_web_address(workspace):
    expected = prepare(TEXT)["fingerprint"]
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=workspace)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        assert prepare(train=f"{address}/text.txt")["fingerprint"] == expected
        with pytest.raises(raytrain.InputError, match="does not exist"):
            prepare(train=f"{address}/absent.txt")
        server.shutdown()
    with pytest.raises(raytrain.InputError, match="download the file and name its path"):
        prepare(train=f"http://127.0.0.1:{free_port()}/text.txt")


def test_the_published_corpora_have_their_published_sizes():
    ptb = shared_data("ptb")
    words = raytrain.prepare(
        "ptb-small", {f"data.{name}": ptb / f"ptb.{name}.txt" for name in ("train", "valid", "test")}
    )
    assert words["vocabulary_size"] == 10_000
    assert [split["tokens"] for split in words["splits"].values()] == [929_589, 73_760, 82_430]
    characters = raytrain.prepare("shakespeare-gpt", {"data.train": shared_data("tinyshakespeare")})
    assert characters["vocabulary_size"] == 65
    assert [split["tokens"] for split in characters["splits"].values()] == [1_003_854, 111_540]


@pytest.mark.parametrize("name", COUNTED)
@given(text=st.text("eéệ\u0301\u0323한글 \n", max_size=20), size=st.integers(1, 5))
def test_accents_are_the_same_however_they_are_stored_and_cut(name, text, size):
    def tokens(pieces):
        return [token for group in COUNTED[name].split(pieces) for token in group]

    stored = unicodedata.normalize("NFD", text)
    found = tokens(stored[start : start + size] for start in range(0, len(stored), size))
    assert found == tokens([text])
    assert name == "word" or "".join(found) == unicodedata.normalize("NFC", text)
