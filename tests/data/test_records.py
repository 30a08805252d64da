"""What decides how a file of records is read, and that none of its rows goes missing."""

import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raytrain
from raytrain.data.files.decoding import MAX_RECORD_CHARACTERS
from raytrain.data.files.records import separated
from raytrain.storage.compression import zstd
from tests.support.texts import documents, json_lines, prepare

SPEECH = ["Rain fell.", '"Come inside.', "The door shut, slowly.", 'It is late."', '"Yes."', 'He said "no".']


def written(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize("part_mb", [32, 0.0002])
@pytest.mark.parametrize("place", [0, 20, 40])
def test_the_text_column_does_not_depend_on_which_record_comes_first(place, part_mb):
    def reviews(identify):
        rows = [{"id": identify(index), "review": f"review {index}"} for index in range(40)]
        rows[place:place] = [{"id": identify(index), "review": None} for index in range(20)]
        return json_lines(rows)

    summary = prepare("a.jsonl", reviews(int), part_mb=part_mb)
    assert documents(summary) == [f"review {index}" for index in range(40)]
    assert summary["skipped"] == {"empty_documents": 20}
    with pytest.raises(raytrain.InputError, match="Set data.text_column to one of id, review"):
        prepare("a.jsonl", reviews(str), part_mb=part_mb)


@pytest.mark.parametrize(
    "splits",
    [{"train": "all"}, {"train": ["all/a.parquet", "all/b.jsonl"]}, {"train": "all/b.jsonl", "valid": "all/a.parquet"}],
)
def test_a_file_whose_texts_are_all_missing_is_not_read_by_its_ids(splits):
    Path("all").mkdir()
    pq.write_table(pa.table({"id": ["r1"], "review": [None]}), "all/a.parquet")
    Path("all/b.jsonl").write_text(json_lines([{"id": 2, "review": "fine boots"}]))
    with pytest.raises(raytrain.InputError, match="Set data.text_column"):
        prepare("all", **splits)


def test_corpora_may_each_have_their_own_name_for_the_text():
    Path("code.jsonl").write_text(json_lines([{"path": "a.py", "content": "pass"}]))
    summary = prepare("web.csv", "url,text\nx,hello\n", train=["web.csv", "code.jsonl"])
    assert documents(summary) == ["hello", "pass"]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "code,remark\nA1,the lid is loose\n"), ("a.jsonl", '{"body": 3, "remark": "the lid is loose"}')],
)
def test_a_usual_name_does_not_make_a_column_the_text(name, content):
    with pytest.raises(raytrain.InputError, match="does not show which column"):
        prepare(name, content)


@pytest.mark.parametrize("header", [[], ["text"], ["Sentence"], ["review_text"]])
def test_a_single_column_keeps_its_first_row(header):
    texts = ["It rains, again.", "  two long\nlines", "one more", "and another", "text"]
    summary = prepare("a.csv", written([text] for text in [*header, *texts, ""]))
    assert documents(summary) == texts
    assert summary["skipped"] == {"empty_documents": 1}


def test_a_first_row_that_may_be_a_header_is_asked_about():
    with pytest.raises(raytrain.InputError, match="first row, 'Alice', may be the header or the first text"):
        prepare("a.csv", "Alice\nBob\n")
    assert documents(prepare("a.csv", text_column="Alice")) == ["Bob"]
    with pytest.raises(raytrain.InputError, match="Remove any title"):
        prepare("a.csv", "What our customers wrote in March\n\ntext\nfine boots\n")


@pytest.mark.parametrize(
    "content", ["1\n2\n", "1,2\n3,4\n", "5.1,3.5,setosa\n4.9,3.0,setosa\n", "price\n" + "1,5\n" * 5]
)
def test_a_row_of_numbers_is_not_taken_for_a_tables_header(content):
    Path("a.csv").write_text(content)
    with pytest.raises(raytrain.InputError, match="may be data and not a header"):
        raytrain.prepare({"data": {"kind": "table", "train": "a.csv"}, "task": "own:Task", "model": "own:Model"})


@pytest.mark.parametrize("name", ["a.tsv", "a.csv"])
@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize("texts", [SPEECH, SPEECH[:4], ["Plain."] * 80 + SPEECH[:4], ['"Yes," she said.', '"No."']])
def test_a_file_without_quoting_keeps_its_rows_and_its_quotes(name, separator, texts):
    rows = [("speaker", "sentence", "votes"), *(("s", text, "2") for text in texts)]
    assert documents(prepare(name, "".join(separator.join(row) + "\n" for row in rows))) == texts


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("texts", [SPEECH, [*SPEECH, "two\nlines", " a\ttab"], ["code:\n\tone\n\ttwo\nend"]])
def test_a_tsv_with_quoting_is_unquoted(quoting, texts):
    content = written([("id", "text"), *enumerate(texts)], delimiter="\t", quoting=quoting)
    assert documents(prepare("a.tsv", content)) == texts


def test_a_tsv_that_is_valid_both_ways_is_asked_about():
    with pytest.raises(raytrain.InputError, match="3 rows if its quotes are text, and 2 if"):
        prepare("a.tsv", 'text\n"Come in.\nNow."\n')


def test_the_rows_that_an_open_quote_takes_along_are_counted():
    summary = prepare("a.csv", 'id,text\n1,kept\n2,"open\n3,c\n4,d\n', bad_records="skip")
    assert (documents(summary), summary["skipped"]) == (["kept"], {"bad_records": 3})


@pytest.mark.parametrize(
    "content",
    [
        ",text\n0,a b\n1,c\n",
        "Export,\n,\nid,text\n0,a b\n1,c\n",
        "Export\nid\ttext\n0\ta b\n1\tc\n",
        'id, text\n0, "a b"\n1, c\n',
        "text;\na b;\nc;\n",
        "\ufeffsep=;\r\ntext;price\r\na b;1,5\r\nc;2,5",
        "id,text\n0,a b\nid,text\n1,c\n",
    ],
)
def test_the_header_is_found_as_people_save_it(content):
    assert documents(prepare("a.csv", content)) == ["a b", "c"]


def test_zstd_with_a_window_of_2_gib_is_read():
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    content = packer.compress(b'{"body": "a comment"}\n') + packer.flush()
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.decompress(content)
    assert documents(prepare("a.jsonl.zst", content)) == ["a comment"]


@pytest.mark.parametrize("suffix", [".gz", ".zst", ".bz2", ".xz"])
def test_a_name_that_gives_the_wrong_compression_is_explained(suffix):
    with pytest.raises(raytrain.InputError, match=f"Cannot unpack a.txt{suffix}: .*correct the {suffix} in its name"):
        prepare(f"a.txt{suffix}", "plain text, which a browser has unpacked")


@pytest.mark.parametrize(
    ("name", "pack"), [("a.txt.gz", gzip.compress), ("a.txt.zst", zstd.compress)], ids=["gzip", "zstd"]
)
def test_a_download_that_was_cut_short_is_refused(name, pack):
    with pytest.raises(raytrain.InputError, match="Cannot unpack .* download it again"):
        prepare(name, pack(b"some text")[:-4])


def test_a_mark_that_contradicts_the_encoding_is_refused():
    with pytest.raises(raytrain.InputError, match="UTF-8's byte-order mark is not cp1252"):
        prepare("a.txt", "café".encode("utf-8-sig"), encoding="cp1252")


def test_a_row_of_endless_short_lines_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(separated, "MAX_RECORD_CHARACTERS", 1000)
    with pytest.raises(raytrain.InputError, match=f"a.csv:2: a record is over {MAX_RECORD_CHARACTERS:,}"):
        prepare("a.csv", "id,text\n" + '"a\n",' * 1000, bad_records="skip")


def test_a_message_names_few_of_very_many_columns():
    with pytest.raises(raytrain.InputError) as refusal:
        prepare("a.jsonl", json.dumps({f"key{index}" * 50: "a" for index in range(5000)}))
    assert len(str(refusal.value)) < 2000
