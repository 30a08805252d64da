"""The `raytrain k8s` command."""

from typing import Annotated

import typer

from raytrain.cli.arguments import AllowChange, AsJson, AsSweep, ConfigOrRun, Overrides, Trust
from raytrain.cli.output import print_json
from raytrain.version import __version__


def k8s(
    config: ConfigOrRun,
    overrides: Overrides = None,
    image: Annotated[str, typer.Option(help="For every pod.")] = f"raytrain:{__version__}",
    name: Annotated[str | None, typer.Option(help="The RayJob's name. By default the run folder's.")] = None,
    namespace: Annotated[str | None, typer.Option(help="By default kubectl's.")] = None,
    secret: Annotated[
        list[str] | None, typer.Option(help="A Secret whose keys become variables, such as AWS_*. May be repeated.")
    ] = None,
    pull_secret: Annotated[
        list[str] | None, typer.Option(help="A Secret that lets the pods pull the image. May be repeated.")
    ] = None,
    service_account: Annotated[str | None, typer.Option(help="For all pods, as for a role that reaches S3.")] = None,
    gpus_per_node: Annotated[int | None, typer.Option(help="GPUs in each worker pod. By default 1.")] = None,
    memory: Annotated[str | None, typer.Option(help="For each worker pod. By default 8Gi a worker.")] = None,
    spot: Annotated[bool, typer.Option(help="Let the workers run on spot nodes.")] = True,
    on_demand: Annotated[
        int | None, typer.Option(metavar="N", help="Keep N workers on on-demand nodes, and put the rest on spot nodes.")
    ] = None,
    spot_label: Annotated[
        str | None,
        typer.Option(metavar="KEY=VALUE", help="What marks a spot node. By default the labels of the large clouds."),
    ] = None,
    protect_head: Annotated[
        bool, typer.Option(help="Keep the head and the submitter off spot nodes, and safe from eviction.")
    ] = True,
    restricted: Annotated[
        bool, typer.Option("--restricted", help="Give every pod a securityContext for Pod Security's restricted level.")
    ] = False,
    queue: Annotated[str | None, typer.Option(help="The Kueue LocalQueue that the job waits in.")] = None,
    grace_seconds: Annotated[int, typer.Option(help="How long a pod that is deleted has to save.")] = 120,
    ttl_seconds: Annotated[
        int | None, typer.Option(help="The cluster's time to live after the job has ended. By default 0.")
    ] = None,
    deadline_seconds: Annotated[int | None, typer.Option(help="End a job for good once it has run this long.")] = None,
    retries: Annotated[int, typer.Option(help="How often a failed job resumes on a new cluster.")] = 3,
    patch: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="YAML to merge into the RayJob. May be repeated.")
    ] = None,
    prepare: Annotated[bool, typer.Option("--prepare", help="A job without GPUs that prepares the data.")] = False,
    allow_change: AllowChange = False,
    sweep: AsSweep = False,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Print a KubeRay RayJob that trains this config.

    Example: raytrain k8s ptb-small run.dir=s3://bucket/runs/ptb --secret s3 | kubectl apply --server-side -f -
    """
    from ruamel.yaml import YAML

    from raytrain.api import clusters

    text = clusters.k8s(
        config,
        *overrides or (),
        patch=patch,
        prepare=prepare,
        allow_change=allow_change,
        sweep=sweep,
        trust=trust,
        image=image,
        name=name,
        namespace=namespace,
        secret=secret,
        pull_secret=pull_secret,
        service_account=service_account,
        gpus_per_node=gpus_per_node,
        memory=memory,
        spot=spot,
        on_demand=on_demand,
        spot_label=spot_label,
        protect_head=protect_head,
        restricted=restricted,
        queue=queue,
        grace_seconds=grace_seconds,
        ttl_seconds=ttl_seconds,
        deadline_seconds=deadline_seconds,
        retries=retries,
    )
    if as_json:
        print_json({"apiVersion": "v1", "kind": "List", "items": list(YAML(typ="safe").load_all(text))})
    else:
        print(text, end="")
