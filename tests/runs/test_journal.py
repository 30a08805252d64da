"""What is written to the journal is read back once, in order."""

import math

from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import SEGMENT_LINES, Entry, JournalReader, JournalWriter
from raytrain.storage.location import Location


def test_a_reader_gets_each_entry_once_across_segments_and_attempts(anywhere):
    run = RunFolder(Location.of(anywhere))
    reader = JournalReader(run)
    step = 0
    for attempt, bursts in ((1, [3, SEGMENT_LINES - 3, 0, 2 * SEGMENT_LINES + 1]), (2, []), (3, [2])):
        (run.location / f"attempts/{attempt:04d}/attempt.json").write(b"{}")
        writer = JournalWriter(run, attempt)
        for burst in bursts:
            steps = list(range(step, step + burst))
            step += burst
            for number in steps:
                writer.append(Entry(kind="note", step=number, text="line\nbreaks\u2028 stay\r inside"))
            writer.flush()
            assert [entry.step for entry in reader.new_entries()] == steps
    assert [entry.step for entry in JournalReader(run).new_entries()] == list(range(step))


def test_values_that_are_not_finite_survive_as_valid_json():
    run = RunFolder(Location.of("run"))
    writer = JournalWriter(run, 1)
    writer.append(Entry(kind="metrics", step=1, metrics={"a": math.nan, "b": -math.inf}))
    writer.flush()
    (entry,) = JournalReader(run).new_entries()
    assert str(entry.metrics) == "{'a': nan, 'b': -inf}"
    assert b'"a":"NaN"' in (run.location / "journal").files()[0].read()
