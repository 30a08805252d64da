import json
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import raytrain
from raytrain.data.dataset import Dataset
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
    assert {name: (each.dtype.name, each.tolist()) for name, each in found.items()} == {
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
        CSV.replace(",", "\t").encode("utf-16"),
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
    assert (len(valid), abs(valid.mean() - 2500) < 200) == (500, True)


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
    ],
)
def test_what_is_ambiguous_is_named(content, settings, message):
    with pytest.raises(raytrain.InputError, match=message):
        prepare("t.csv", content, **settings)


def test_a_table_needs_a_task_of_the_users():
    with pytest.raises(raytrain.InputError, match="task.kind must name your own task"):
        raytrain.prepare({"data": {"kind": "table", "train": "t.csv"}})
