"""The `raytrain k8s` command."""

from typing import Annotated

import typer

from raytrain.cli.arguments import AllowChange, AsJson, ConfigName, Overrides
from raytrain.cli.output import print_json
from raytrain.version import __version__


def k8s(
    config: ConfigName,
    overrides: Overrides = None,
    image: Annotated[str, typer.Option(help="For the head and the workers.")] = f"raytrain:{__version__}",
    name: Annotated[str | None, typer.Option(help="The RayJob's name. By default the run folder's.")] = None,
    namespace: Annotated[str | None, typer.Option(help="By default kubectl's.")] = None,
    secret: Annotated[
        list[str] | None, typer.Option(help="A Secret whose keys become variables, such as AWS_*. May be repeated.")
    ] = None,
    service_account: Annotated[str | None, typer.Option(help="For all pods, as for a role that reaches S3.")] = None,
    gpus_per_node: Annotated[int | None, typer.Option(help="GPUs in each worker pod. By default 1.")] = None,
    memory: Annotated[str | None, typer.Option(help="For each worker pod. By default 8Gi a worker.")] = None,
    spot: Annotated[bool, typer.Option(help="Let the workers run on spot nodes.")] = True,
    grace_seconds: Annotated[int, typer.Option(help="How long a pod that is deleted has to save.")] = 120,
    retries: Annotated[int, typer.Option(help="How often a failed job resumes on a new cluster.")] = 3,
    patch: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="YAML to merge into the RayJob. May be repeated.")
    ] = None,
    prepare: Annotated[bool, typer.Option("--prepare", help="A job without GPUs that prepares the data.")] = False,
    allow_change: AllowChange = False,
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
        image=image,
        name=name,
        namespace=namespace,
        secret=secret,
        service_account=service_account,
        gpus_per_node=gpus_per_node,
        memory=memory,
        spot=spot,
        grace_seconds=grace_seconds,
        retries=retries,
    )
    if as_json:
        print_json({"apiVersion": "v1", "kind": "List", "items": list(YAML(typ="safe").load_all(text))})
    else:
        print(text, end="")
