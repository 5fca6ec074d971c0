"""Makes the run of `gangflow run MANIFEST --supervise`."""

from typing import NamedTuple

import click

from gangflow.core.gang import StoreAddress
from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.manifests.run import choice, runtimes
from gangflow.manifests.run.workload import cluster_options, with_runtime
from gangflow.manifests.supervise.run import SupervisedRun, Supervision


class Request(NamedTuple):
    """The options that a script's do not cover."""

    retries: int | None  # None leaves the job's own limit
    runtime_path: str | None
    is_dry_run: bool = False
    source: str | None = None  # a file to read in place of the manifest's and the runtime's


def run_of(
    script: Script, request: Request, settings: Settings, address: StoreAddress, is_unattended: bool
) -> SupervisedRun:
    """Return the run of the manifest that is the script's command."""
    retries, runtime_path, is_dry_run, source = request
    manifest = choice.choose(source or script.command[0], None if source else runtime_path)
    given = script.kubernetes or {}
    place = {name: given[name] for name in ("context", "namespace") if name in given}
    is_offline = manifest.runtime or (is_dry_run and runtimes.built_in(manifest.written))
    manifest = with_runtime(manifest, None if is_offline else cluster_options(manifest, (), settings)._replace(**place))
    for warning in manifest.warnings:
        click.echo(f"Warning: {manifest.where}: {warning}", err=True)
    return SupervisedRun(script, Supervision(manifest, runtime_path, retries), settings, address, is_unattended)
