"""Preparing tables: the types of columns, labels, and what is refused."""

import datetime
import json
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import raytrain
from raytrain.data.prepared.dataset import Dataset
from raytrain.storage.location import Location

COLUMNS = {"age": [31, 4, 57], "size": [1.5, 0.25, -2.0], "town": ["Łódź", "Bath", "Łódź"], "ill": [True, False, True]}
CSV = "age,size,town,ill\n31,1.5,Łódź,true\n4,0.25,Bath,false\n57,-2.0,Łódź,true\n"


def prepare(name, content=None, **settings):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    data = {"kind": "table", "train": name, "valid_fraction": 0, **settings}
    return raytrain.prepare({"data": data, "task": "tests.support.own:Separating"})


def tensors(summary, split="train"):
    rows = Dataset.open(Location.of(summary["dir"])).splits[split]
    return rows.take(np.arange(len(rows)))


def test_columns_become_tensors_of_their_kind():
    summary = prepare("t.csv", CSV, columns={"x": ["age", "size"], "town": "town", "flag": "ill"}, label_column="town")
    found = tensors(summary)
    assert {name: (tensor.dtype.name, tensor.tolist()) for name, tensor in found.items()} == {
        "x": ("float32", [[31, 1.5], [4, 0.25], [57, -2]]),
        "town": ("int64", [1, 0, 1]),
        "flag": ("bool", [True, False, True]),
    }
    assert (summary["classes"], summary["shapes"]) == (["Bath", "Łódź"], {"x": [2], "town": [], "flag": []})


def test_every_format_gives_one_fingerprint():
    pq.write_table(pa.table(COLUMNS), "t.parquet")
    pyarrow.feather.write_feather(pa.table(COLUMNS), "t.arrow")
    np.savez("t.npz", **COLUMNS)
    lines = [json.dumps(dict(zip(COLUMNS, row, strict=True))) for row in zip(*COLUMNS.values(), strict=True)]
    Path("t.jsonl").write_text("\n\n".join(lines))
    Path("t.json").write_text(f"[{','.join(lines)}]")
    clean = prepare("t.csv", CSV)["fingerprint"]
    assert {prepare(f"t.{suffix}")["fingerprint"] for suffix in ("parquet", "arrow", "npz", "jsonl", "json")} == {clean}


@pytest.mark.parametrize(
    "content",
    [
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace(",", "\t"),
        "sep=;\n" + CSV.replace(",", ";").replace(".", ",").replace("true", "TRUE"),
        "Patients,,,\n\n" + CSV.replace("age,size", " Age ,SIZE") + ",,,\n",
        "".join(f"{index or ''},{line}\n" for index, line in enumerate(CSV.splitlines())),
        CSV.replace("Łódź", unicodedata.normalize("NFD", "Łódź"), 1),
    ],
    ids=["windows", "tabs", "decimal-comma", "title", "pandas-index", "decomposed-accents"],
)
def test_a_csv_as_people_save_it_gives_the_same_rows(content):
    assert prepare("u.CSV", content, columns=list(COLUMNS))["fingerprint"] == prepare("t.csv", CSV)["fingerprint"]


def test_lists_and_arrays_keep_their_shape_and_types_widen_across_splits():
    np.savez("t.npz", grid=np.arange(12).reshape(3, 2, 2))
    Path("v.jsonl").write_text('{"grid": [[0.5, 1], [2, 3]]}')
    summary = prepare("t.npz", valid="v.jsonl")
    assert tensors(summary)["grid"].tolist() == np.arange(12.0).reshape(3, 2, 2).tolist()
    assert tensors(summary, "valid")["grid"].dtype == tensors(summary)["grid"].dtype == np.float32


def test_held_out_rows_come_from_all_over_a_sorted_file():
    summary = prepare("t.csv", "n\n" + "\n".join(map(str, range(5000))), valid_fraction=0.1)
    train, valid = (tensors(summary, split)["n"] for split in ("train", "valid"))
    assert sorted([*train, *valid]) == list(range(5000))
    assert len(valid) == 500
    assert abs(valid.mean() - 2500) < 200


def test_a_no_break_space_in_a_name_is_a_space():
    assert prepare("t.csv", "n,town\n1,New York\n2,New\xa0York\n", label_column="town")["classes"] == ["New York"]


@pytest.mark.parametrize("other", ["WELL", "well.", "\uff57\uff45\uff4c\uff4c"])
def test_names_that_look_alike_stay_apart_with_a_note(other, capsys):
    assert len(prepare("t.csv", f"n,state\n1,well\n2,ill\n3,{other}\n", label_column="state")["classes"]) == 3
    assert f"state has both 'well' and '{other}'" in capsys.readouterr().err


def test_three_decimals_are_a_fraction_in_a_file_without_decimal_commas():
    assert tensors(prepare("t.csv", "a;b\n1.125;2\n0.5;3\n"))["a"].tolist() == [1.125, 0.5]


def test_missing_numbers_and_numeric_names_are_taken_when_asked():
    found = tensors(prepare("t.csv", "a,zip\n1,01234\n,90210\n", missing="nan", categories="zip"))
    np.testing.assert_equal(found, {"a": [1, np.nan], "zip": [0, 1]})


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("a,b\n1,2\n,3\n", {}, "t.csv:3: a has no value. Fill it in, or set data.missing=nan"),
        ('a,b\n1,2\n"1,234",3\n', {}, "t.csv:3: '1,234' in the column a is not a plain number"),
        ('a,b\n1,2\n"1,234",3\n"5,678",4\n', {}, "t.csv:3: '1,234' in the column a is not a plain number"),
        ("a,b\n15%,2\n20%,3\n", {}, "t.csv:2: '15%' in the column a is not a plain number"),
        ("a,b\nx,2\n5,3\n", {}, "t.csv:3: '5' in the column a is a number among names"),
        ('a,b\n"[1]",2\n"[1,2]",3\n', {}, r"t.csv:3: a has the shape \(2,\) here, and \(1,\) above"),
        ("a,b\n#DIV/0!,2\n5,3\n6,4\n", {}, "t.csv:2: '#DIV/0!' in the column a is not a plain number"),
        ("a;b\n90;2\n1.743;3\n5;0,5\n", {}, "t.csv:3: the point in '1.743' may mark thousands, since '0,5' has"),
        pytest.param("a;b\n1.743;3\n" + "1;2\n" * 5000 + "5;0,5\n", {}, "t.csv:2: the point in", id="blocks-apart"),
        ("a,b\n1,2,3\n", {}, "t.csv:2: this row has more cells"),
        ("a,b\n1,\n", {"label_column": "b"}, "t.csv:2: b has no class"),
        ("age,b\n1,2\n", {"columns": "agee"}, "has no column 'agee'. Did you mean age"),
        ("a,b\n", {}, "has no rows"),
        *[
            (f'a,b\n"{date}",1\n', {}, "t.csv:2: .* in the column a is not a plain date")
            for date in ("01/02/2024", "1.2.2024", "3 Jan 2024", "March 3rd, 2024", "03-Jan-24", "09:30", "2024-01")
        ],
        ("a,b\n2024-01-01,1\n2024-13-01,2\n", {}, "t.csv:3: '2024-13-01' in the column a is out of range"),
        ("a,b\n1,1\n1e999,2\n", {}, "t.csv:3: '1e999' in the column a is out of range"),
        ("a,b\n1,1\n12345678901234567890123,2\n", {}, "t.csv:3: .* is out of range"),
        ("a,b\n1234567890123456789,1\n,2\n", {"missing": "nan"}, "t.csv:2: .* is too long to go with decimals or gaps"),
        ("a,b\n1234567890123456789,0.5\n", {"columns": {"x": ["a", "b"]}}, "t.csv:2: .* is too long"),
        ("a,b\n1,-1\n2,0\n3,1\n", {"label_column": "b"}, "b has the labels -1, 0 and 1"),
        *[
            (f'a,b\n1,cat\n2,indoor\n3,"{both}"\n', {"label_column": "b"}, "t.csv:4: .* looks like several labels")
            for both in ("cat,toy", "cat, indoor", "cat indoor")
        ],
        ('a,b\n1,"[0, 1]"\n2,"[1, 0]"\n', {"label_column": "b"}, "t.csv:2: .* every row has just one"),
        ('a,b\n1,"[0.3, 0.7]"\n2,"[1, 0]"\n', {"label_column": "b"}, "t.csv:2: .* Soft labels need a Dataset"),
        ('a,b\n1,"[0, 2]"\n2,"[2, 2]"\n', {"label_column": "b"}, "t.csv:3: .* is neither a list of classes"),
    ],
)
def test_what_is_ambiguous_is_named(content, settings, message):
    with pytest.raises(raytrain.InputError, match=message):
        prepare("t.csv", content, **settings)


@pytest.mark.parametrize(
    "values",
    [
        [1700000001.5, 1700000020.5, 1.5],
        [1e39, 1.0, 2.0],
        [1e-60, 2e-60, 3e-60],
        [123456789, None, 7],
        [1.00000001, 1.00000002, 1.00000003],
        [2460000.51, 2460000.52, 2460900.5],
    ],
)
def test_numbers_that_float32_would_lose_are_kept_in_float64(values):
    pq.write_table(pa.table({"a": values}), "t.parquet")
    found = tensors(prepare("t.parquet", missing="nan"))["a"]
    assert found.dtype == np.float64
    np.testing.assert_equal(found, np.array(values, float))


def test_ordinary_decimals_stay_float32_though_a_few_meet_by_chance():
    random = np.random.default_rng(0)
    np.savez("t.npz", unit=random.random(20_000), price=random.uniform(1e5, 1e6, 20_000), count=np.arange(20_000))
    found = tensors(prepare("t.npz", columns={"x": ["unit", "price", "count"], "price": "price"}))
    assert found["x"].dtype == found["price"].dtype == np.float32


def test_ids_that_are_joined_with_decimals_stay_apart_however_far_apart_they_stand():
    content = "id,size\n16777216,0.5\n" + "1,2\n" * 5000 + "16777217,1\n"
    joined = tensors(prepare("t.csv", content, columns={"x": ["id", "size"]}))["x"]
    assert joined[[0, -1]].tolist() == [[16777216, 0.5], [16777217, 1]]


def test_dates_become_seconds_in_every_format():
    times = [datetime.datetime(2024, 1, 31), datetime.datetime(2024, 1, 31, 0, 0, 1)]
    pq.write_table(pa.table({"at": times}), "t.parquet")
    np.savez("t.npz", at=np.array(times, "datetime64[s]"))
    Path("t.csv").write_text("at\n2024-01-31\n2024-01-31T01:00:01+01:00\n")
    for name in ("t.parquet", "t.npz", "t.csv"):
        assert tensors(prepare(name))["at"].tolist() == [1706659200, 1706659201]
    assert tensors(prepare("u.csv", "at\n2024-01-31 00:00:00.25\n"))["at"].tolist() == [1706659200.25]
    assert tensors(prepare("t.csv", categories="at"))["at"].tolist() == [0, 1]


def test_a_column_that_starts_empty_is_what_its_later_rows_hold():
    summary = prepare("t.csv", "n,town,pair\n" + "1,,\n" * 5000 + '2,Bath,"[1, 2]"\n', missing="nan")
    assert [tensor[-1].tolist() for tensor in tensors(summary).values()] == [2, 1, [1, 2]]


def test_long_ids_and_versions_stay_apart_as_names():
    content = "id,version\n12345678901234567890,1.1\n12345678901234567891,1.10\n"
    found = tensors(prepare("t.csv", content, categories=["id", "version"]))
    assert found["id"].tolist() == found["version"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("labels", "settings", "classes", "codes"),
    [
        ([2, -1, 0, 1], {}, ["0", "1", "2"], [2, 0, 1]),
        ([1, -1], {}, ["-1", "1"], [1, 0]),
        ([-2, -1, 0], {}, ["-2", "-1", "0"], [0, 1, 2]),
        ([-1, 0, 1], {"categories": "label"}, ["-1", "0", "1"], [0, 1, 2]),
        (["a;b", "a"], {"categories": "label"}, ["a", "a;b"], [1, 0]),
        (["a;b", "a"], {"multi_label": False}, ["a", "a;b"], [1, 0]),
        (["dog", "hot dog", "tench, Tinca tinca"], {}, ["dog", "hot dog", "tench, Tinca tinca"], [0, 1, 2]),
    ],
)
def test_only_what_is_one_class_becomes_one(labels, settings, classes, codes, capsys):
    pq.write_table(pa.table({"n": range(len(labels)), "label": labels}), "t.parquet")
    summary = prepare("t.parquet", label_column="label", **settings)
    assert (summary["classes"], tensors(summary)["label"].tolist()) == (classes, codes)
    assert ("Left 1 rows out" in capsys.readouterr().err) == (len(codes) < len(labels))


def test_a_class_label_keeps_the_files_own_numbers():
    features = json.dumps({"info": {"features": {"label": {"names": ["no", "yes"]}}}})
    pq.write_table(pa.table({"n": [5, 6], "label": [-1, 1]}, metadata={"huggingface": features}), "t.parquet")
    found = tensors(prepare("t.parquet", label_column="label"))
    assert (found["n"].tolist(), found["label"].tolist()) == ([6], [1])


def test_rows_with_equal_inputs_fall_on_one_side_of_the_hold_out():
    content = "x,label\n" + "".join(f"{number % 300 / 8},{number % 7}\n" for number in range(900))
    summary = prepare("t.csv", content, label_column="label", valid_fraction=0.2)
    train, valid = (tensors(summary, split)["x"] for split in ("train", "valid"))
    assert (len(train), len(valid), set(train) & set(valid)) == (720, 180, set())


def test_new_rows_are_not_cut_to_fit_a_trained_models_types():
    summary = prepare("t.csv", CSV, columns={"age": "age", "x": ["age", "size"]})
    schema = Dataset.open(Location.of(summary["dir"])).schema
    sent = {name: schema.reader(name, False).read([31.5], str) for name in ("age", "size")}
    assert schema.joined(sent, ["x"])["x"].tolist() == [[31.5, 31.5]]
    with pytest.raises(raytrain.InputError, match="takes age as int64, which cannot hold 31.5"):
        schema.joined(sent, ["age"])
    with pytest.raises(raytrain.InputError, match="takes size as float32, which cannot hold 1e"):
        schema.joined(sent | {"size": np.array([1e39])}, ["x"])


def test_a_table_without_labels_needs_a_task_of_the_users():
    with pytest.raises(raytrain.InputError, match="data.label_column must name .* your own task"):
        raytrain.prepare({"data": {"kind": "table", "train": "t.csv"}})
