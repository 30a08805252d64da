"""The `raytrain submit` command."""

from typing import Annotated

import typer

from raytrain.cli.arguments import AllowChange, AsJson, AsSweep, ConfigOrRun, Fresh, Overrides, Trust
from raytrain.cli.output import print_json, print_rows, print_status, print_sweep


def submit(
    config: ConfigOrRun,
    overrides: Overrides = None,
    address: Annotated[
        str | None, typer.Option(metavar="URL", help="The Ray dashboard. By default RAY_API_SERVER_ADDRESS.")
    ] = None,
    working_dir: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Send this whole folder, not only what the settings name.")
    ] = None,
    runtime_env: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="A Ray runtime environment. May be repeated."),
    ] = None,
    wait: Annotated[bool, typer.Option(help="Follow the job to its end. Ctrl-C leaves it running.")] = True,
    retries: Annotated[int, typer.Option(help="How often a driver that is killed or lost is started again.")] = 0,
    fresh: Fresh = False,
    allow_change: AllowChange = False,
    sweep: AsSweep = False,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Train as a job on a Ray cluster. The same command resumes it.

    Example: raytrain submit ptb-small run.dir=s3://bucket/runs/ptb --address http://127.0.0.1:8265
    """
    from raytrain.api import clusters

    job = clusters.submit(
        config,
        *overrides or (),
        address=address,
        working_dir=working_dir,
        runtime_env=runtime_env,
        wait=wait,
        retries=retries,
        fresh=fresh,
        allow_change=allow_change,
        sweep=sweep,
        trust=trust,
    )
    if job.sweep:
        print_sweep({**job.sweep, "job_id": job.job_id, "job_status": job.job_status}, as_json)
    elif job.attempts:
        print_status(job, as_json)
    elif as_json:
        print_json(job.model_dump(include={"run", "state", "job_id", "job_status"}))
    else:
        print_rows({"run": job.run, "job": f"{job.job_id}, {job.job_status.lower()}"})
