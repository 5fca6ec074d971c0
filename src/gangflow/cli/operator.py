"""The command `gangflow operator`.

`python3 -m gangflow.cli.operator` is a stable entry point: installed Deployments run it, so this module must keep its
name and its options. Run that way, it loads nothing of a launcher. The imports inside the commands keep `gangflow
--help` quick.
"""

import json
import re

import click

from gangflow.cli.shared import ExplainingGroup, examples

_INSTALL = examples(
    "gangflow operator manifests --crds-only | kubectl apply -f -",
    "gangflow operator manifests --image IMAGE | kubectl apply -f -",
)
_kinds = click.option("--kinds", metavar="KIND,...", help="Only these, as in JobSet,tfjobs.mpba.fbk.eu.")
_namespace = click.option("--namespace", "-n", help="Only this namespace's jobs.")


def _address(ctx: click.Context, param: click.Parameter, value: str | None) -> tuple[str, int] | None:
    if value is None:
        return None
    parts = re.fullmatch(r"\[?([^\[\]]*)\]?:([0-9]{1,5})", value)
    if not parts or not 0 < int(parts[2]) < 65536:
        raise click.BadParameter("it must be like 127.0.0.1:8080, or :8080 for every interface.")
    return parts[1], int(parts[2])


@click.group(cls=ExplainingGroup, epilog=_INSTALL)
def operator() -> None:
    """Serve JobSets, TrainJobs and training jobs that kubectl applies."""


@operator.command(epilog=examples("gangflow operator run", "gangflow operator run -n research --kinds JobSet"))
@_namespace
@_kinds
@click.option("--context", envvar="GANGFLOW_KUBERNETES_CONTEXT", help="Of the kubeconfig; by default the current one.")
@click.option("--listen", metavar="[HOST]:PORT", callback=_address, help="Serve /healthz, /readyz and /metrics.")
@click.option("--lease-seconds", type=click.IntRange(3, 3600), default=15, help="How long a dead leader is awaited.")
@click.option("--cluster-domain", envvar="CUSTOM_CLUSTER_DOMAIN", default="", help="Ends the hosts in TF_CONFIG.")
def run(
    namespace: str | None,
    kinds: str | None,
    context: str | None,
    listen: tuple[str, int] | None,
    lease_seconds: int,
    cluster_domain: str,
) -> None:
    """Run the operator, in a pod or here, until Ctrl-C or SIGTERM."""
    import logging

    import uvloop

    from gangflow.manifests.operator.main import Operator, Options
    from gangflow.manifests.operator.scope import Scope

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("gangflow").setLevel(logging.INFO)
    options = Options(context, listen, lease_seconds, cluster_domain)
    uvloop.run(Operator(Scope.of(kinds, namespace), options).run())


@operator.command(epilog=_INSTALL)
@click.option("--image", help="The operator's image, built from gangflow's Dockerfile.")
@click.option("--run-as-user", metavar="UID", type=click.IntRange(1, 2**31 - 1), help="For an image that runs as root.")
@click.option("--crds-only", is_flag=True, help="To apply first, or for an operator outside the cluster.")
@click.option("--runtimes-only", is_flag=True, help="The built-in runtimes of TrainJobs, for such an operator.")
@_namespace
@_kinds
def manifests(
    image: str | None,
    run_as_user: int | None,
    crds_only: bool,
    runtimes_only: bool,
    namespace: str | None,
    kinds: str | None,
) -> None:
    """Print the CRDs, the roles, the Deployment and the built-in runtimes, for `kubectl apply -f -`.

    On a new cluster apply --crds-only first, since kubectl takes a runtime only once its CRD is there.
    """
    import importlib.metadata

    import yaml

    from gangflow.manifests.kinds.trainjob import runtimes
    from gangflow.manifests.operator import crds, install
    from gangflow.manifests.operator.scope import Scope

    if image is not None and not re.fullmatch(r"\S+", image):
        raise click.BadParameter("it must be an image's name, as in example.com/gangflow:1.", param_hint="--image")
    if crds_only and runtimes_only:
        raise click.UsageError("Give --crds-only or --runtimes-only, not both: the CRDs must be applied first.")
    scope = Scope.of(kinds, namespace)
    objects = [crds.definition(kind) for kind in scope.resources]
    if runtimes_only:
        objects = list(runtimes.built_in().values())
    elif not crds_only:
        if not image:
            image = f"gangflow:{importlib.metadata.version('gangflow')}"
            click.echo(f"The image is {image}, which the nodes must have. Name another with --image.", err=True)
        objects += install.objects(scope, image, run_as_user)
    unshared = json.loads(json.dumps(objects))  # or YAML would have anchors
    click.echo(yaml.dump_all(unshared, Dumper=yaml.CSafeDumper, sort_keys=False, width=120), nl=False)


if __name__ == "__main__":
    operator()
