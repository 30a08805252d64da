"""Trains the configs that have published results to their end, with a SIGKILL and a resume on the way.

python benchmarks/published.py [CONFIG ...] [--data DIR] [--out DIR]

A finished run is not trained again, so a second call only reports, and draws the curves.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from matplotlib import pyplot

import raytrain
from tests.support.runs import COMMAND, curve, entries
from tests.support.servers import kill_tree

PTB = {split: f"ptb/ptb.{split}.txt" for split in ("train", "valid", "test")}
SHAKESPEARE = {"train": "tinyshakespeare/input.txt"}
MNIST = {"train": "mnist/train-images-idx3-ubyte.gz", "test": "mnist/t10k-images-idx3-ubyte.gz"}


@dataclass(frozen=True)
class Panel:
    """One plot of the figure, which shows the recipes that share a set of data."""

    title: str
    metric: str
    limits: tuple[float, float]


WORDS = Panel("Penn Treebank", "perplexity", (30, 250))
CHARACTERS = Panel("tinyshakespeare", "loss", (1.6, 2.8))
DIGITS = Panel("MNIST under attack", "robust_accuracy", (0, 1))


@dataclass(frozen=True)
class Recipe:
    """How one shipped config is trained, interrupted and scored."""

    files: dict[str, str]
    panel: Panel
    kill_after: int
    """The run is killed once it has a checkpoint at or past this step."""
    evaluation: tuple[str, ...] = ()
    """Arguments of a closing `raytrain eval`, for a figure that training does not give."""


RECIPES = {
    "ptb-small": Recipe(PTB, WORDS, 10_000),
    "ptb-tied": Recipe(PTB, WORDS, 3_000),
    "shakespeare-gpt-cpu": Recipe(SHAKESPEARE, CHARACTERS, 1_000),
    "shakespeare-gpt-fast": Recipe(SHAKESPEARE, CHARACTERS, 140),
    "mnist-fgsm": Recipe(MNIST, DIGITS, 2_000, ("--split", "test", "eval.attack.restarts=10")),
}


def saved_step(name: str) -> int:
    with contextlib.suppress(raytrain.InputError):
        return raytrain.status(f"runs/{name}").checkpoint_step or 0
    return 0


def train(name: str, overrides: list[str], kill_after: int | None) -> None:
    """Runs `raytrain train`, and adds the seconds that it took to a file, which outlasts this script."""
    start = time.monotonic()
    with (
        open(f"{name}.log", "a") as log,
        subprocess.Popen([*COMMAND, "train", name, *overrides], stdout=log, stderr=log) as job,
    ):
        while kill_after and job.poll() is None and saved_step(name) < kill_after:
            time.sleep(1)
        if kill_after and job.poll() is None:
            kill_tree(job.pid)
        elif job.wait():
            sys.exit(f"{name} failed. See {Path(log.name).resolve()}.")
    with open(f"{name}.seconds", "a") as seconds:
        print(round(time.monotonic() - start), file=seconds)


def reproduce(name: str, data: Path | None) -> dict:
    recipe = RECIPES[name]
    result = Path(f"{name}.json")
    if not result.exists():
        overrides = []
        if data:
            overrides = [f"data.{split}={data / file}" for split, file in recipe.files.items()]
        if saved_step(name) < recipe.kill_after:
            train(name, overrides, recipe.kill_after)
        train(name, overrides, None)
        found = raytrain.status(f"runs/{name}").model_dump()
        found["seconds"] = [int(line) for line in Path(f"{name}.seconds").read_text().split()]
        if recipe.evaluation:
            evaluate = [*COMMAND, "eval", f"runs/{name}", *recipe.evaluation, "--json"]
            found["eval"] = json.loads(subprocess.run(evaluate, check=True, stdout=subprocess.PIPE).stdout)
        result.write_text(json.dumps(found))
    return json.loads(result.read_text())


def draw(names: list[str], file: Path) -> None:
    """Draws a panel for each set of data. A dotted line marks where a run was resumed."""
    panels = {}
    for name in names:
        panels.setdefault(RECIPES[name].panel, []).append(name)
    figure, axes = pyplot.subplots(
        1, len(panels), figsize=(4.2 * len(panels), 3.4), squeeze=False, layout="constrained"
    )
    for (panel, members), plot in zip(panels.items(), axes[0], strict=True):
        for name in members:
            run = f"runs/{name}"
            colour = None
            for split, style in (
                ("valid", {"marker": "o", "markersize": 3, "label": name}),
                ("train", {"alpha": 0.25}),
            ):
                steps, values = zip(*curve(f"{split}/{panel.metric}", run).items(), strict=True)
                colour = plot.plot(steps, values, color=colour, linewidth=1, **style)[0].get_color()
            for entry in entries(run):
                if entry.kind == "started" and entry.step:
                    plot.axvline(entry.step, color=colour, linestyle=":", linewidth=1)
        plot.set(title=panel.title, xlabel="step", ylabel=panel.metric.replace("_", " "), ylim=panel.limits)
        plot.legend()
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("configs", nargs="*", default=list(RECIPES), metavar="CONFIG", help=", ".join(RECIPES))
    parser.add_argument("--data", type=Path, help="a folder with ptb/, tinyshakespeare/ and mnist/; else downloads")
    parser.add_argument("--out", type=Path, default=Path("runs/published"))
    arguments = parser.parse_args()
    unknown = set(arguments.configs) - set(RECIPES)
    if unknown:
        parser.error(f"there is no recipe for {', '.join(unknown)}. Choose from {', '.join(RECIPES)}.")
    data = arguments.data.resolve() if arguments.data else None
    arguments.out.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(arguments.out):
        for name in arguments.configs:
            print(name, json.dumps(reproduce(name, data), indent=1), flush=True)
        draw(arguments.configs, Path("curves.png"))


if __name__ == "__main__":
    main()
