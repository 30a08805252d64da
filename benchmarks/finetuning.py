"""Fine-tuning beside TRL, PEFT and transformers' Trainer: python benchmarks/finetuning.py PART --data DIR

    speed      trained tokens a second and peak memory of LoRA on SmolLM2-135M, on the first rows of Dolly
    agreement  token ids, masks and the first losses beside TRL, for chats and for preferences
    quality    DistilBERT on SST-2 and STS-B beside the Trainer, and sick-lstm

DIR holds `finetune` and `glove`. Run it with a Python that has raytrain, trl and datasets.
"""

import argparse
import contextlib
import csv
import gzip
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import raytrain
from raytrain.data.prepared.dataset import Dataset
from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import JournalReader
from raytrain.storage.location import Location

PEERS = Path(__file__).resolve().parent / "peers"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "distilbert/distilbert-base-uncased"
ROWS = 64
PYTHON = [sys.executable]
TORCHRUN = [*PYTHON, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
TRAIN = [*PYTHON, "-m", "raytrain", "train", "chat-lora", "data.train=chats.jsonl", "data.valid_fraction=0"]
TRAIN += ["run.dir=run", "--fresh", "train.epochs=2", "task.sample_tokens=0", "log.every_steps=1"]
HERE = {"cluster.launcher": "local", "tracking.uri": "none", "log.every_steps": 1}
TUNED = {"model_init_kwargs": {"dtype": "bfloat16"}, "gradient_checkpointing": False, "num_train_epochs": 2}


def trl(rows: int, batches: int, **settings: Any) -> list[str]:
    sizes = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": batches}
    return [str(PEERS / "with_trl.py"), CHAT_MODEL, "chats.jsonl", json.dumps(sizes | settings)]


PEFT = [str(PEERS / "with_peft.py"), CHAT_MODEL, "chats.jsonl"]
CONTENDERS = {
    "raytrain": TRAIN,
    "raytrain-local": [*TRAIN, "cluster.launcher=local", "cluster.cpus_per_worker=2", "tracking.uri=none"],
    "trl-default": PYTHON + trl(8, 1),
    "trl-unpadded": PYTHON + trl(1, 16, **TUNED),
    "trl-unpadded-ddp": TORCHRUN + trl(1, 8, ddp_backend="gloo", **TUNED),
    "trl-packed": PYTHON + trl(1, 3, packing=True, **TUNED),
    "trl-grouped": PYTHON + trl(4, 4, train_sampling_strategy="group_by_length", **TUNED),
    "peft": PYTHON + PEFT,
    "peft-ddp": TORCHRUN + PEFT,
}


def read_rows(file: Path, count: int) -> list[Any]:
    with gzip.open(file, "rt") as lines:
        return list(map(json.loads, itertools.islice(lines, count)))


def write_rows(name: str, rows: Any) -> str:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def dolly(data: Path, count: int) -> list[Any]:
    chats = []
    for row in read_rows(data / "finetune" / "dolly-3000.jsonl.gz", count):
        asked = "\n\n".join(filter(None, [row["instruction"], row["context"]]))
        chats.append(
            {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": row["response"]}]}
        )
    return chats


def watched(command: list[str]) -> tuple[str, float, float]:
    """Runs a command. Returns its last line, and the peak resident GB of its largest process and of all together."""
    largest = 0
    total = 0
    with open("output.txt", "w") as output, psutil.Popen(command, stdout=output, stderr=subprocess.DEVNULL) as job:
        while job.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes = [process.memory_info().rss for process in (job, *job.children(recursive=True))]
                largest = max(largest, *sizes)
                total = max(total, sum(sizes))
            time.sleep(0.25)
    if job.returncode:
        raise RuntimeError(f"{command} failed.")
    return Path("output.txt").read_text().splitlines()[-1], largest / 1e9, total / 1e9


def entries(run: str, metric: str) -> list[Any]:
    return [entry for entry in JournalReader(RunFolder.open(run)).new_entries() if metric in entry.metrics]


def last_epoch() -> dict[str, float]:
    """Times a run's second epoch from the end of its first, so with the evaluation and the save between them."""
    steps = entries("run", "train/loss")
    counts = raytrain.prepare("chat-lora", "data.train=chats.jsonl", "data.valid_fraction=0", quiet=True)["splits"]
    return {"tokens": counts["train"]["trained_tokens"], "seconds": steps[-1].time - steps[len(steps) // 2 - 1].time}


def speed(data: Path, contenders: list[str], rounds: int) -> None:
    write_rows("chats.jsonl", dolly(data, ROWS))
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _, name in itertools.product(range(rounds), contenders):
        line, largest, total = watched(CONTENDERS[name])
        epoch = last_epoch() if name.startswith("raytrain") else json.loads(line)
        rates[name].append(epoch["tokens"] / epoch["seconds"])
        print(
            f"{name:18}{rates[name][-1]:7.1f} trained tokens/s  {largest:.2f} GB largest  {total:.2f} GB in all",
            flush=True,
        )
    for name in contenders[1:]:
        ratios = [ours / theirs for ours, theirs in zip(rates[contenders[0]], rates[name], strict=True)]
        print(f"{contenders[0]} over {name}: {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")


def prepared_rows(config: str, file: str) -> dict[str, Any]:
    summary = raytrain.prepare(config, f"data.train={file}", "data.valid_fraction=0", quiet=True)
    rows = Dataset.open(Location.of(summary["dir"])).splits["train"]
    return rows.take(np.arange(len(rows)))


def first_losses(config: str, file: str, trainer: Any, *overrides: str) -> None:
    """Trains both sides from raytrain's first adapter for three steps, each on all of the rows, in fp32."""
    count = len(trainer.train_dataset)
    settings = [HERE, f"data.train={file}", "data.valid_fraction=0", f"run.dir={config}", "task.sample_tokens=0"]
    settings += [f"train.batch_size={count}", "train.precision=fp32", "optimizer.schedule.kind=constant", *overrides]
    settings += ["optimizer.schedule.warmup_steps=0", "cluster.cpus_per_worker=2"]
    raytrain.train(config, *settings, "train.steps=0", quiet=True)
    first = {name: weight for name, weight in raytrain.load_model(config).state_dict().items() if ".lora_" in name}
    assert not trainer.model.base_model.model.load_state_dict(first, strict=False).unexpected_keys
    raytrain.train(config, *settings, "train.steps=3", quiet=True)
    trainer.train()
    print(config, "raytrain", *(f"{entry.metrics['train/loss']:.6f}" for entry in entries(config, "train/loss")))
    print(config, "TRL     ", *(f"{log['loss']:.6f}" for log in trainer.state.log_history if "loss" in log))


def agreement(data: Path) -> None:
    import datasets
    import peft
    import transformers
    import trl as library

    sys.path.insert(0, str(PEERS))
    from with_trl import sft_trainer

    chats = dolly(data, 3000) + read_rows(data / "finetune" / "messages-kto-mix.jsonl.gz", 300)
    chats = [{"messages": row["messages"]} for row in chats]
    ours = prepared_rows("chat-lora", write_rows("all.jsonl", chats))
    theirs = sft_trainer(CHAT_MODEL, chats, "trl").train_dataset
    end, line_break = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL).encode("<|im_end|>\n")
    masks = {tuple(tokens): trained > 0 for tokens, trained in zip(ours["tokens"], ours["trained"], strict=True)}
    same_ids = [row for row in theirs if tuple(row["input_ids"]) in masks]
    same_masks = 0
    for row in same_ids:
        ids, labels = np.array(row["input_ids"]), np.array(row["labels"])
        follows_end = (ids == line_break) & (np.roll(ids, 1) == end)
        same_masks += np.array_equal(masks[tuple(ids)], (labels != -100) & ~follows_end)
    print(f"Rows: {len(ours['tokens'])} here and {len(theirs)} in TRL. Equal ids: {len(same_ids)}.")
    print(f"Equal masks, but for the line break after an answer's end token, which TRL trains on: {same_masks}.")

    short = [row for row in chats[:40] if len(json.dumps(row)) < 500][:4]
    exact = {"bf16": False, "max_steps": 3, "lr_scheduler_type": "constant", "logging_steps": 1}
    exact |= {"per_device_train_batch_size": 4, "gradient_checkpointing": False}
    trainer = sft_trainer(CHAT_MODEL, short, "trl", **exact)
    trainer.train_dataset = trainer.train_dataset.map(lambda row: {"labels": [*row["labels"][:-1], -100]})
    first_losses("chat-lora", write_rows("short.jsonl", short), trainer)

    # Without the line break, both sides sum the same tokens.
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    pairs = [
        {
            "prompt": tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True, tokenize=False),
            "chosen": row["messages"][1]["content"],
            "rejected": other["messages"][1]["content"],
        }
        for row, other in zip(short, short[::-1], strict=True)
    ]
    trainer = library.DPOTrainer(
        CHAT_MODEL,
        args=library.DPOConfig("trl", use_cpu=True, report_to="none", save_strategy="no", learning_rate=1e-5, **exact),
        train_dataset=datasets.Dataset.from_list(pairs),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    first_losses("dpo-lora", write_rows("pairs.jsonl", pairs), trainer)


def text_rows(file: Path) -> list[dict[str, Any]]:
    with gzip.open(file, "rt") as lines:
        if ".tsv" in file.name:
            rows = csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
            return [{"text": row["sentence"], "label": int(row["label"])} for row in rows]
        return [{"text": text, "pair": pair, "label": float(score)} for text, pair, score in csv.reader(lines)]


def quality(data: Path, contenders: list[str]) -> None:
    """Both sides have bf16 and seed 0, and are scored at their last step."""
    vectors = min((data / "glove").glob("*.txt"))
    jobs = {
        "sst2": ("sst2-train-10000.tsv.gz", "sst2-dev.tsv.gz", ["text-classifier", "train.precision=bf16"]),
        "stsb": ("stsb-train.csv.gz", "stsb-dev.csv.gz", ["text-classifier", "train.precision=bf16"]),
        "sick": ("sick-train.tsv.gz", "sick-trial.tsv.gz", ["sick-lstm", f"init.vectors={vectors}"]),
    }
    for name, (*names, settings) in jobs.items():
        train, valid = (data / "finetune" / file for file in names)
        if "raytrain" in contenders:
            settings += [f"data.train={train}", f"data.valid={valid}", f"run.dir={name}"]
            began = time.perf_counter()
            status = raytrain.train(*settings, *(["task.kind=regression"] if name == "stsb" else []), quiet=True)
            scores = {key: round(value, 4) for key, value in status.metrics.items() if key.startswith("valid/")}
            print(name, "raytrain", scores, f"{time.perf_counter() - began:.0f} s", flush=True)
        if "trainer" in contenders and name != "sick":
            files = [write_rows(f"{file.name}.jsonl", text_rows(file)) for file in (train, valid)]
            command = [*PYTHON, str(PEERS / "with_trainer.py"), ENCODER, *files, '{"bf16": true, "seed": 0}']
            print(name, "Trainer", watched(command)[0], flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["speed", "agreement", "quality"])
    parser.add_argument("--data", type=lambda name: Path(name).resolve(), required=True)
    parser.add_argument("--contenders", nargs="+", choices=[*CONTENDERS, "trainer"])
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        if arguments.part == "speed":
            speed(arguments.data, arguments.contenders or list(CONTENDERS), arguments.rounds)
        elif arguments.part == "agreement":
            agreement(arguments.data)
        else:
            quality(arguments.data, arguments.contenders or ["raytrain", "trainer"])


if __name__ == "__main__":
    main()
