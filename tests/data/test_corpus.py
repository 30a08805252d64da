"""Records, compression, tokenizers, and preparing in parts."""

import bz2
import csv
import functools
import gzip
import hashlib
import http.server
import io
import json
import lzma
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import raytrain
from raytrain.config.data import TokenSettings
from raytrain.data.files.decoding import PIECE_CHARACTERS, lines_of
from raytrain.data.files.sources import find_sources
from raytrain.data.prepared.dataset import Dataset
from raytrain.data.prepared.shards import Digest
from raytrain.data.text import work
from raytrain.data.text.parts import whole_file
from raytrain.data.text.tokenizers.byte import ByteTokenizer
from raytrain.storage.compression import zstd
from raytrain.storage.location import Location
from tests.support.pretrained import write_tokenizer
from tests.support.ranks import require_same_bits
from tests.support.runs import TRANSFORMER, shared_data, snapshot, train
from tests.support.texts import columns, prepare

DOCUMENTS = ["le café, est là", 'two\nlines, "quoted"', "naïve 🙂; end"]
LINES = "".join(json.dumps({"id": str(index), "text": text}) + "\n" for index, text in enumerate(DOCUMENTS))


def decoded(summary, chosen=slice(None)):
    return Dataset.open(Location.of(summary["dir"])).schema.decode(columns(summary)["tokens"][chosen].tolist())


def as_csv(separator, header=("id", "text")):
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows([header, *enumerate(DOCUMENTS)])
    return file.getvalue()


def as_arrow(write):
    sink = pa.BufferOutputStream()
    write(pa.table({"n": [1, 2, 3], "story": DOCUMENTS}), sink)
    return sink.getvalue().to_pybytes()


def stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def prose(words, seed=0):
    generator = random.Random(seed)
    parts = ["the", "quick", "naïve", "1234", "it's", "🙂", "fox.", "\n", "\n\n", " ", "日本語"]
    return " ".join(generator.choices(parts, k=words)) + "\n"


SPACED_OUT = "\n \n" + LINES.replace("\n", "\n\n").replace("\\n", "\\r\\n")
SAVED = {
    "a.jsonl.gz": gzip.compress(LINES[:30].encode()) + gzip.compress(LINES[30:].encode()),
    "a.jsonl.zst": zstd.compress(LINES[:30].encode()) + zstd.compress(LINES[30:].encode()),
    "a.ndjson.bz2": bz2.compress(LINES.encode()),
    "A b é.JSONL.XZ": lzma.compress(LINES.encode()),
    "Perl::Doc [1].jsonl": LINES,
    "windows.jsonl": SPACED_OUT.replace("\n", "\r\n").rstrip().encode("utf-8-sig"),
    "array.json": json.dumps([{"Text": text} for text in DOCUMENTS], indent=1),
    "a.csv": as_csv(",").encode("utf-8-sig"),
    "excel.csv": "sep=;\n" + as_csv(";", ("ID", " TEXT ")),
    "a.tsv": "Stories\n\n" + as_csv("\t") + "\t\n\t\n",
    "a.parquet": as_arrow(pq.write_table),
    "a.arrow": as_arrow(stream),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_same_documents_have_one_fingerprint_however_they_are_saved(name):
    summary = prepare(name, SAVED[name])
    assert decoded(summary) == "".join(f"{text}<eos>" for text in DOCUMENTS)
    assert summary["fingerprint"] == prepare("clean.jsonl", LINES)["fingerprint"]


def test_a_hubs_folder_gives_each_split_its_own_files():
    files = {
        "train-0.jsonl": LINES,
        "test-0.jsonl": '{"text": "held"}',
        "README.md": "Notes",
        ".ipynb_checkpoints": "x",
    }
    Path("hub").mkdir()
    for name, content in files.items():
        Path("hub", name).write_text(content)
    assert [split["documents"] for split in prepare("hub", test="hub")["splits"].values()] == [3, 1]


@pytest.mark.parametrize("tokenizer", ["word", "char", "byte", "bpe", "made/tokenizer.json", "made"])
def test_every_document_ends_with_an_end_token_and_empty_ones_are_counted(tokenizer):
    write_tokenizer("made", prose(200))
    summary = prepare(
        "a.jsonl",
        '{"text": ""}\n' + LINES.replace("\n", '\n{"text": " "}\n', 1) + '{"text": null}',
        tokenizer=tokenizer,
    )
    assert (summary["splits"]["train"]["documents"], summary["skipped"]) == (3, {"empty_documents": 3})
    assert columns(summary)["tokens"][-1] == Dataset.open(Location.of(summary["dir"])).schema.end
    assert columns(summary)["tokens"].dtype == (np.uint8 if summary["vocabulary_size"] <= 256 else np.uint16)


def test_a_word_vocabulary_is_limited_and_its_unknown_rate_reported():
    summary = prepare("a.txt", "a a a a b b b c c d\n", tokenizer="word", vocabulary_size=4)
    assert decoded(summary) == "a a a a b b b <unk> <unk> <unk>\n"
    assert summary["unknown_rate"] == {"train": 3 / 11}
    assert decoded(prepare("a.txt", tokenizer="word", min_count=2)) == "a a a a b b b c c <unk>\n"


@pytest.mark.parametrize("spaces", ["byte_level", "metaspace"])
@pytest.mark.parametrize("line_ends", [True, False])
def test_encoding_in_pieces_and_parts_agrees_with_encoding_whole(spaces, line_ends):
    text = prose(40_000) if line_ends else prose(40_000).replace("\n", "") + "\n"
    whole = write_tokenizer("made", text[:5000], spaces).encode(text).ids
    assert columns(prepare("a.txt", text, tokenizer="made", part_mb=0.02))["tokens"].tolist() == [*whole, 0]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.txt", {"tokenizer": "word"}),
        ("a.txt", {"tokenizer": "char"}),
        ("a.txt", {"tokenizer": "bpe", "vocabulary_size": 280}),
        ("a.txt", {"document": "line"}),
        ("a.jsonl", {"tokenizer": "word"}),
        ("a.parquet", {}),
    ],
)
def test_the_fingerprint_does_not_depend_on_the_parts(name, settings):
    Path("a.txt").write_bytes(prose(3000).replace("\n", "\r\n").encode("utf-8-sig"))
    Path("a.jsonl").write_text("".join(json.dumps({"story": prose(20, seed)}) + "\n" for seed in range(100)))
    pq.write_table(pa.table({"text": [prose(20, seed) for seed in range(100)]}), "a.parquet", row_group_size=7)
    whole = prepare(name, **settings, valid_fraction=0.3)
    parts = prepare(name, **settings, valid_fraction=0.3, part_mb=0.002, shard_mb=0.001, dir="parts")
    assert {**parts, "dir": None} == {**whole, "dir": None}
    assert columns(parts, "valid")["tokens"].tolist() == columns(whole, "valid")["tokens"].tolist()
    assert not list(Path("parts/partial").iterdir())


@given(st.binary(max_size=60), st.integers(0, 60))
def test_a_digest_is_put_together_from_its_parts(content, cut):
    parts = [Digest.of(memoryview(part)) for part in (content[:cut], content[cut:])]
    assert Digest.joined(parts) == Digest.of(memoryview(content))
    assert Digest.of(memoryview(b"\0" + content)) != Digest.of(memoryview(content))


def test_an_interrupted_job_continues_from_its_finished_parts(anywhere, monkeypatch, capsys):
    expected = prepare("a.txt", prose(3000))["fingerprint"]
    rows = work._Encoder.rows
    calls = []

    def interrupted(encoder, chunk):
        calls.append(chunk.segment.start)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return rows(encoder, chunk)

    monkeypatch.setattr(work._Encoder, "rows", interrupted)
    with pytest.raises(KeyboardInterrupt):
        prepare("a.txt", part_mb=0.002, dir=anywhere)
    assert not Location.of(f"{anywhere}/{expected}").names()
    assert prepare("a.txt", part_mb=0.002, dir=anywhere)["fingerprint"] == expected
    assert len(calls) == len(set(calls)) + 1
    assert "3 of the 7 parts of data.train were done already" in capsys.readouterr().err


def test_a_finished_part_is_not_used_for_another_reading_of_its_file():
    Path("a.csv").write_text("title,body\nshort,long text\n")
    settings = TokenSettings(train=["a.csv"], tokenizer="byte")
    chunk = whole_file(find_sources(settings.sources())["train"][0], settings)

    def encoded(column, indexed=False):
        part = [replace(chunk, column=column)]
        return work.encode_part(work.PartTask(part, settings, Location.of("work"), ByteTokenizer().to_bytes(), indexed))

    assert [encoded(column).shards[0].count for column in ("title", "body")] == [6, 10]
    assert encoded("body").reused
    assert encoded("body", indexed=True).index


def test_jobs_that_prepare_one_folder_at_once_leave_it_intact(anywhere):
    expected = decoded(prepare("a.txt", prose(3000)))
    with ThreadPoolExecutor(3) as pool:
        summaries = list(
            pool.map(lambda size: prepare("a.txt", part_mb=0.001, shard_mb=size, dir=anywhere), [0.001, 0.001, 0.0007])
        )
    assert [decoded(summary) for summary in summaries] == [expected] * 3


def test_a_large_file_on_s3_is_read_in_ranges_and_a_late_fault_has_its_line(bucket):
    Location.of(f"{bucket}/in/a.jsonl").write((LINES * 100).encode())
    assert (
        prepare(f"{bucket}/in/*.jsonl", part_mb=0.002)["fingerprint"] == prepare("a.jsonl", LINES * 100)["fingerprint"]
    )
    Location.of(f"{bucket}/in/a.jsonl").write((LINES * 100 + "{").encode())
    with pytest.raises(raytrain.InputError, match="a.jsonl:301: this line is not JSON"):
        prepare(f"{bucket}/in", part_mb=0.002)


BAD = LINES + '{"text": "cut\n[1]\n{"id": "5"}\n{"text": ["a"]}\n{"text": "\\ud83d"}\n' + "[" * 100_000 + "\n"


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.jsonl", BAD, {}, "a.jsonl:4: this line is not JSON.*data.bad_records=skip"),
        ("a.jsonl", '{"text": ""}', {}, "has no text"),
        ("a.jsonl", LINES, {"text_column": "txt"}, "has no column 'txt'. data.text_column may name: id, text"),
        ("a.jsonl", LINES, {"template": "{text}", "loss_on": "id"}, "data.template does not"),
        ("a.csv", "text\nfine\na, b\n", {}, "a.csv:3: this row has more cells"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', {}, "a.csv:2: its quotes do not pair up"),
        ("a.parquet", SAVED["a.parquet"][:-9], {}, "Cannot read a.parquet as parquet"),
        ("a.parquet.txt", SAVED["a.parquet"], {}, "an archive or a binary file"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", {}, "git lfs pull"),
        ("a.txt", "text", {"tokenizer": "a.json"}, "does not exist"),
        ("a.txt", "text", {"tokenizer": "character"}, "Did you mean char?"),
    ],
    ids=range(11),
)
def test_bad_input_is_explained_and_nothing_is_written(name, content, settings, message):
    with pytest.raises(raytrain.InputError, match=message):
        prepare(name, content, **settings)
    assert set(snapshot()) == {Path(name)}


def test_bad_records_are_counted_when_skipped():
    summary = prepare("a.jsonl", BAD, bad_records="skip")
    assert summary["skipped"] == {"bad_records": 6}
    assert summary["fingerprint"] == prepare("b.jsonl", LINES)["fingerprint"]


def test_a_tokenizers_error_names_the_file_once_whatever_the_file_is_called():
    with pytest.raises(raytrain.InputError, match="^word: A word is over"):
        prepare("word", "x" * 3_000_000, tokenizer="word")


def test_an_end_token_that_the_tokenizer_lacks_is_named():
    write_tokenizer("made", prose(200))
    with pytest.raises(raytrain.InputError, match="data.end_token cannot be '<stop>': made has no such token"):
        prepare("a.txt", "text", tokenizer="made", end_token="<stop>")


def test_a_record_past_the_limit_is_refused_before_it_is_read_whole():
    endless = iter(lambda: "x" * PIECE_CHARACTERS, None)
    with pytest.raises(raytrain.InputError, match="line 1: a record is over 67,108,864 characters"):
        next(lines_of(endless, "line {}".format))


def test_the_odd_files_get_the_setting_that_fixes_them():
    questions = str(shared_data("odd/gsm8k_test.jsonl"))
    verse = str(shared_data("odd/ru_ruslan_i_lyudmila.cp1251.txt"))
    with pytest.raises(raytrain.InputError, match=r'data.template="\{question\}\\n\{answer\}"'):
        prepare(questions)
    assert prepare(questions, template="{question}\\n{answer}")["splits"]["train"]["documents"] == 1319
    with pytest.raises(raytrain.InputError, match=r"cp1251.txt:\d+: the byte .* is not utf-8 text. Set data.encoding"):
        prepare(verse)
    assert "Руслан" in decoded(prepare(verse, encoding="cp1251"))


@pytest.mark.parametrize(
    ("tokenizer", "expected"), [("byte", "four<eos>"), ("word", "four\n"), ("bpe", " four<|endoftext|>")]
)
def test_the_loss_is_limited_to_one_column(tokenizer, expected):
    rows = '{"q": "two and two", "a": "four"}\n' * 40
    summary = prepare("a.jsonl", rows, template="Q: {q}\\nA: {a}", loss_on="a", tokenizer=tokenizer)
    assert decoded(summary, columns(summary)["trained"] == 1) == expected * 40


@pytest.mark.usefixtures("corpus")
def test_a_limited_loss_is_the_mean_over_its_tokens_and_keeps_the_same_bits():
    for name in ("train", "valid"):
        pairs = (line.rpartition(" ") for line in Path(f"{name}.txt").read_text().splitlines())
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"q": q, "a": a}) + "\n" for q, _, a in pairs))
    status = require_same_bits(
        TRANSFORMER, "data.train=train.jsonl", "data.valid=valid.jsonl", "data.template={q} {a}", "data.loss_on=a"
    )
    reader = raytrain.load_language_model("run", "latest")
    ids = torch.tensor([reader.tokenizer.end, *reader.tokenizer.encode(Path("valid.txt").read_text())])
    log_probabilities = torch.cat([reader.model(window[None])[0].log_softmax(1) for window in ids[:-1].split(6)])
    losses = -log_probabilities[range(155), ids[1:]]
    assert status.metrics["valid/count"] == 62
    assert status.metrics["valid/loss"] == pytest.approx(losses.view(31, 5)[:, 3:].mean().item())


@pytest.mark.usefixtures("corpus")
@pytest.mark.parametrize("model", [{}, TRANSFORMER])
def test_a_mix_keeps_the_same_bits(model):
    require_same_bits(model, "data.train=[train.txt,test.txt]", "data.weights=[1,3]")
    with pytest.raises(raytrain.InputError, match="data.weights"):
        train(model, "data.train=[train.txt,test.txt]", "data.weights=[1,2]")


def test_a_download_is_cached_fetched_again_when_it_changes_and_can_be_pinned(workspace, capsys):
    fetched = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        """Serves files, and records each download."""

        def do_GET(self):
            fetched.append(self.path)
            super().do_GET()

    Path("a.txt").write_text("old\n")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=workspace)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/a.txt"
        assert decoded(prepare(address)) == "old\n<eos>"
        assert decoded(prepare(address, tokenizer="word")) == "old\n"
        assert len(fetched) == 1
        assert "Downloading http" in capsys.readouterr().err
        Path("a.txt").write_text("newer\n")
        assert decoded(prepare(address)) == "newer\n<eos>"
        with pytest.raises(raytrain.InputError, match=f"has the SHA-256 .*, not {'0' * 64}"):
            prepare(f"{address}#sha256={'0' * 64}")
        pinned = f"{address}#sha256={hashlib.sha256(Path('a.txt').read_bytes()).hexdigest()}"
        prepare(pinned)
        server.shutdown()
    shutil.rmtree("prepared")
    assert decoded(prepare(pinned)) == "newer\n<eos>"
