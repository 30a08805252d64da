"""Training on a user's IterableDataset."""

from pathlib import Path

import pytest

import raytrain
from raytrain.runs.folder import RunFolder
from tests.support.poison import poisoned
from tests.support.ranks import KillAfter, finish_on, require_same_bits, train_on
from tests.support.runs import curve, entries, refusal, train, warnings
from tests.support.shards import numbers_in, require_same_samples_under_kills, seen_by_step, write_tars
from tests.support.streams import COUNT, streamed

PAIRS = {"data.collate": "tests.support.streams:pairs"}
EPOCH = list(range(COUNT))


def notes():
    return "\n".join(entry.text for entry in entries() if entry.kind == "note")


@pytest.mark.parametrize(
    ("seed", "config", "settings"),
    [
        (0, streamed("Whole"), {}),
        (1, streamed("Uneven"), {}),
        (2, streamed("Stateful"), {}),
        (3, streamed("from_hub_library"), PAIRS),
        (4, streamed("from_hub_library", buffer=12), PAIRS),
    ],
    ids=["undivided", "uneven", "stateful", "datasets", "datasets-shuffled"],
)
def test_killed_and_resized_at_random_an_epoch_has_each_sample_once_in_the_unbroken_order(seed, config, settings):
    steps = require_same_samples_under_kills(config, settings, seed=seed, steps=14)
    assert sorted(numbers_in(steps[:7])) == sorted(numbers_in(steps[7:])) == EPOCH
    assert [len(numbers_in([step])) for step in steps] == 2 * ([8] * 6 + [5])


def test_a_pipeline_of_the_webdataset_library_resumes_exactly():
    write_tars()
    steps = require_same_samples_under_kills(streamed("from_webdataset"), seed=5, steps=8)
    assert sorted(numbers_in(steps)) == list(range(63))


def test_a_stream_without_an_end_resumes_exactly():
    steps = require_same_samples_under_kills(streamed("endless"), "eval.every_steps=4", seed=6, steps=9)
    assert sorted(numbers_in(steps)) == list(range(72))
    assert "every worker reads all of it" in notes()


def test_each_slice_has_the_samples_that_a_dataloaders_worker_would_give_it():
    train("train.steps=2", "train.batch_size=9", config=streamed("EndlessWithLength"))
    assert seen_by_step() == [[(0, 3, 6), (1, 4, 7), (2, 5, 8)], [(9, 12, 15), (10, 13, 16), (11, 14, 17)]]


@pytest.mark.parametrize("config", [streamed("Sized"), streamed("Uneven"), streamed("from_hub_library", files=1)])
def test_epochs_end_the_run_with_or_without_a_length(config):
    status = train("train.epochs=2", PAIRS if "files" in config["data"]["args"] else {}, config=config)
    assert (status.step, status.epoch, list(curve("valid/count").items())) == (14, 2, [(7, 11), (14, 11)])
    assert sorted(numbers_in(seen_by_step())) == sorted(2 * EPOCH)


def test_a_stated_length_ends_each_epoch_of_an_endless_stream_which_then_goes_on():
    assert train("train.epochs=2", config=streamed("EndlessWithLength")).step == 14
    numbers = numbers_in(seen_by_step())
    assert len(numbers) == len(set(numbers)) == 2 * COUNT
    assert "more samples than its length" in notes()


def test_each_pass_is_told_its_epoch():
    train(config=streamed("Epochs"))
    assert sorted(numbers_in(seen_by_step()[7:])) == [100 + number for number in EPOCH]


def test_a_state_spares_reading_up_to_the_place():
    config = streamed("Stateful", count=1000)
    unbroken = train("train.steps=81", "run.dir=unbroken", config=config)
    train("train.steps=80", config=config)
    Path("read.txt").unlink()
    assert train("train.steps=81", config=config).weights_sha256 == unbroken.weights_sha256
    assert len(Path("read.txt").read_text()) < 100


def test_a_state_that_leaves_something_out_is_passed_over():
    unbroken = train("run.dir=unbroken", config=streamed("Forgetting"))
    train("train.steps=4", config=streamed("Forgetting"))
    assert train(config=streamed("Forgetting")).weights_sha256 == unbroken.weights_sha256
    assert not warnings()


@pytest.mark.parametrize("kind", ["Uneven", "Whole"])
def test_a_sharded_model_trains_on_a_stream(kind):
    require_same_bits(
        "train.shard_model=true", "train.micro_batch_size=4", config=streamed(kind), kill_after=9, workers=3
    )


def test_a_rollback_goes_on_with_the_samples_after_those_that_diverged():
    settings = {"data.kind": "tests.support.streams:Points", "train.rollbacks": 1, "train.steps": 95}
    settings["checkpoint.every_steps"] = 4
    unbroken = train(settings, "run.dir=unbroken", config=poisoned())
    assert train_on(1, settings, config=poisoned(), setup=KillAfter(50)) == [None]
    status = finish_on(2, settings, config=poisoned())
    assert status.weights_sha256 == unbroken.weights_sha256
    manifest = RunFolder.open("run").checkpoints.load_latest(print).manifest
    assert (len(manifest.rollbacks), manifest.epoch, manifest.batch) == (1, 1, 45)


def test_a_fork_goes_on_in_the_same_stream_and_begins_another():
    train("train.steps=3", config=streamed("Whole"))
    seen_by_step()
    fork = {"init": {"source": "run", "fork": True}, "train.steps": 4}
    train(fork, "run.dir=same", config=streamed("Whole"))
    assert numbers_in(seen_by_step()) == list(range(24, 32))
    train(fork, "run.dir=other", config=streamed("Whole", count=40))
    assert numbers_in(seen_by_step()) == list(range(8))


def test_a_stream_with_its_own_randomness_is_refused_unless_the_bits_may_differ():
    with pytest.raises(raytrain.InputError, match="two different results"):
        train(config=streamed("Unseeded"))
    train("train.exact=false", "train.steps=3", config=streamed("Unseeded"))
    assert train("train.exact=false", config=streamed("Unseeded")).step == 14
    assert "does not give the samples that it gave before" in warnings()


def test_other_slices_are_refused_only_where_the_stream_is_divided_among_them():
    train("train.steps=3", config=streamed("Uneven"))
    with pytest.raises(raytrain.InputError, match="Set train.micro_batch_size=3"):
        train("train.micro_batch_size=4", config=streamed("Uneven"))
    seen_by_step()
    train("train.steps=3", "run.dir=whole", config=streamed("Whole"))
    train("train.steps=7", "run.dir=whole", "train.micro_batch_size=4", config=streamed("Whole"))
    assert sorted(numbers_in(seen_by_step())) == EPOCH


CLASSIFIER = {"task": "classifier", "model": "softmax", "optimizer.lr": 0.3}


def test_the_classifier_finds_a_streams_classes():
    status = train(CLASSIFIER, "train.steps=40", config=streamed("Labelled", count=301))
    assert status.metrics["valid/accuracy"] == 1
    assert raytrain.evaluate("run", trust=True)["count"] == 11
    with pytest.raises(raytrain.RaytrainError, match="has the class 2"):
        train(CLASSIFIER, "train.steps=40", "run.dir=named", config=streamed("Labelled", count=301, named=True))


@pytest.mark.parametrize("split", ["train", "valid"])
def test_one_split_may_be_a_stream_and_the_other_have_an_index(split):
    status = train(
        {"task": "classifier", "model": "softmax"}, "train.steps=2", config=streamed("squares", streamed=split)
    )
    assert status.metrics["valid/count"] == 61


def test_a_step_of_several_batches_resumes_exactly_across_the_end_of_a_stream():
    gan = {
        "task": {"kind": "gan", "repeats": {"discriminator": 3}},
        "model": "dcgan",
        "train.steps": 7,
        "train.micro_batch_size": 4,
    }
    assert require_same_bits(gan, config=streamed("squares", streamed="train"), kill_after=5).epoch == 2


def test_check_tries_a_stream_and_estimates_its_memory():
    found = raytrain.check(streamed("Uneven"), "train.micro_batch_size=auto")
    assert (found["sound"], found["steps_per_epoch"], found["steps"]) == (True, None, 14)


def test_an_evaluation_without_an_end_is_limited_or_refused():
    config = streamed("endless")
    config["data"]["valid"] = {"split": "train"}
    assert train("eval.max_batches=2", config=config).metrics["valid/count"] == 16
    with pytest.raises(raytrain.InputError, match="may have no end"):
        train("data.valid_limit=50", "run.dir=other", config=config)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("endless", {"train.steps": None}, "train.steps must be set, since the stream has no __len__"),
        ("endless", {"optimizer.schedule": {"kind": "cosine", "warmup_epochs": 1}}, "goes by the length of an epoch"),
        ("Whole", {"data.args.count": 0}, "has no samples"),
        ("Whole", {"data.sampling": "balanced"}, "cannot choose among the samples of a stream"),
        ("Labelled", {**CLASSIFIER, "task.class_weights": "balanced"}, "cannot count the classes"),
    ],
)
def test_a_mistake_is_explained(kind, settings, message):
    assert message in refusal(settings, config=streamed(kind))
