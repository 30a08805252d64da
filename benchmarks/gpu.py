"""On one GPU, without Ray or MLflow: `gpt2-124m`'s utilisation, what `train.exact` costs, and the peers.

    python benchmarks/gpu.py --data DIR

DIR is as for throughput.py. Lightning and Accelerate are compared if they are installed. `--device cpu` tries the
script itself, on a small model.
"""

import argparse
import contextlib
import importlib.util
import os
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from throughput import compare

import raytrain
from raytrain.runs.folder import RunFolder
from raytrain.runs.journal import JournalReader

GPT2_VOCABULARY = 50_257


def gpt2(on_gpu: bool) -> None:
    """Made-up words stand in for GPT-2's tokens. Its slices are as shipped, and its batch is an eighth."""
    words = torch.randperm(40 * GPT2_VOCABULARY) % (GPT2_VOCABULARY - 2)
    Path("words.txt").write_text("\n".join(" ".join(map(str, line.tolist())) for line in words.split(1000)))
    settings = ["data.train=words.txt", "data.tokenizer=word", "data.valid_fraction=0", "train.batch_size=64"]
    settings += ["cluster.launcher=local", "tracking.uri=none", "eval.splits=[]", "train.steps=25", "log.every_steps=5"]
    settings += [] if on_gpu else ["model={hidden: 12, layers: 1}", "task.window=2"]
    cases = {"eager": [], "eager and exact": ["train.exact=true"], "compiled": [f"train.compile={on_gpu}"]}
    for index, (name, case) in enumerate(cases.items()):
        raytrain.train("gpt2-124m", *settings, *case, f"run.dir=gpt2-{index}", quiet=True)
        entries = JournalReader(RunFolder.open(f"gpt2-{index}")).new_entries()
        records = [entry.metrics for entry in entries if "train/loss" in entry.metrics][1:]
        speed, use = (
            statistics.median(each.get(f"speed/{key}", float("nan")) for each in records)
            for key in ("tokens_per_second", "flop_utilisation")
        )
        print(f"gpt2-124m, {name}: {speed:,.0f} tokens/s, {use:.1%} of the peak", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=os.path.abspath, required=True)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--workloads", nargs="+", default=["lstm", "gpt", "resnet"])
    options = parser.parse_args(namespace=argparse.Namespace(workers=1, rounds=1, peer_python=sys.executable))
    if (on_gpu := options.device == "cuda") and not torch.cuda.is_available():
        sys.exit("There is no GPU here. `--device cpu` tries the script without one.")
    print(torch.cuda.get_device_name() if on_gpu else "CPU", "with torch", torch.__version__)
    peers = [name for name in ("lightning", "accelerate") if importlib.util.find_spec(name)]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        gpt2(on_gpu)
        if not compare(options, ["raytrain", "plain", *peers], scale=3 if on_gpu else 1):
            sys.exit("The losses do not agree.")


if __name__ == "__main__":
    main()
