"""The `raytrain generate` command."""

from typing import Annotated

import typer

from raytrain.cli.arguments import AsJson, RunName, Trust, Weights, Which
from raytrain.cli.output import print_json
from raytrain.errors import InputError
from raytrain.tracking.formatting import printable


def generate(
    run: RunName,
    prompt: Annotated[str, typer.Option(help="Text to go on from, or to answer.")] = "",
    system: Annotated[str, typer.Option(help="A chat model's system prompt.")] = "",
    tokens: Annotated[int, typer.Option(help="The most tokens to write.")] = 300,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int | None, typer.Option(help="Draw only from this many likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Draw only from the likeliest that add up to this.")] = None,
    stop: Annotated[bool, typer.Option(help="Stop where the model ends its document.")] = True,
    count: Annotated[int, typer.Option(help="How many images a GAN draws.")] = 100,
    label: Annotated[str | None, typer.Option(help="The class for a conditional GAN to draw.")] = None,
    out: Annotated[
        str | None,
        typer.Option(
            help="The file to write. For a GAN a PNG grid, by default RUN-samples.png, or a folder of images."
        ),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier output.")] = False,
    seed: Annotated[int, typer.Option(help="The same seed gives the same result.")] = 0,
    checkpoint: Which = "best",
    weights: Weights = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Write text with a language model, or draw images with a GAN.

    Example: raytrain generate runs/demo --prompt 'The "for" statement'
    """
    from raytrain.api import inference
    from raytrain.data.images.pixels import SUFFIXES
    from raytrain.storage.destination import Destination
    from raytrain.storage.location import Location
    from raytrain.tasks.pictures import png_bytes

    is_image = bool(out) and Location.of(out or "").name.lower().endswith(SUFFIXES)
    folder = out if out and not is_image and inference.draws_images(run) else None
    destination = Destination(Location.of(out), overwrite) if out and not folder else None
    result = inference.generate(
        run,
        prompt,
        system=system,
        tokens=tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        stop=stop,
        count=count,
        label=label,
        seed=seed,
        out=folder,
        overwrite=overwrite,
        checkpoint=checkpoint,
        weights=weights,
        trust=trust,
    )
    if folder:
        key = "folder"
    elif isinstance(result, str):
        if destination:
            destination.write(result.encode())
        key = "text"
    else:
        destination = destination or Destination(Location.of(f"{Location.of(run).name}-samples.png"), overwrite)
        if not destination.location.name.lower().endswith(".png"):
            raise InputError(f"--out cannot be {out}: a GAN's grid is a PNG. End it with .png, or name a folder.")
        destination.write(png_bytes(result))
        key = "file"
        result = str(destination.location)
    if as_json:
        print_json({key: result})
    else:
        print(printable(str(result)))
