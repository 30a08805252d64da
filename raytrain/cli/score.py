"""The `raytrain score` command."""

from typing import Annotated

import typer

from raytrain.cli.arguments import AsJson, RunName, Trust, Weights, Which
from raytrain.cli.output import print_json
from raytrain.tracking.formatting import printable


def score(
    run: RunName,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Text, with one sentence on each line.")],
    context: Annotated[str, typer.Option(help="Text that comes before every line.")] = "",
    contexts: Annotated[
        str | None, typer.Option(metavar="FILE", help="A context for each line, on the same line.")
    ] = None,
    tokens: Annotated[bool, typer.Option("--tokens", help="Show each token's score too.")] = False,
    end: Annotated[bool, typer.Option(help="Score the end of each line too.")] = True,
    encoding: Annotated[str | None, typer.Option(help="Of the files. By default UTF-8.")] = None,
    checkpoint: Which = "best",
    weights: Weights = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Give each line of a file its natural log-probability under a language model.

    Example: raytrain score runs/ptb-small sentences.txt --tokens
    """
    from raytrain.api import language

    lines = language.score(
        run,
        file,
        context=context,
        contexts=contexts,
        tokens=tokens,
        end=end,
        encoding=encoding,
        checkpoint=checkpoint,
        weights=weights,
        trust=trust,
    )
    if as_json:
        print_json(
            {
                "log_probability": sum(line["log_probability"] for line in lines),
                "count": sum(line["count"] for line in lines),
                "lines": lines,
            }
        )
        return
    for line in lines:
        print(printable(f"{line['log_probability']:.4f}\t{line['count']}\t{line['text']}"))
        for token in line.get("tokens", ()):
            print(f"\t{token['log_probability']:.4f}\t{token['token']!r}")
