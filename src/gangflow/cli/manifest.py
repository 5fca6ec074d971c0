"""`gangflow run` and `gangflow check` for a JobSet, a TrainJob or a training job."""

from collections.abc import Sequence

import click
import yaml

from gangflow.cli.running import run_in_terminal
from gangflow.cli.terminal.display import Terminal
from gangflow.core.gang import StoreAddress
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.manifests import catalog
from gangflow.manifests.kinds.trainjob.kind import TrainJob
from gangflow.manifests.run import choice, runtimes
from gangflow.manifests.run.workload import ManifestRun, cluster_options, with_runtime


def check(paths: Sequence[str], runtime_path: str | None = None) -> int:
    """Validate each file, and return the exit code."""
    faulty = [path for path in paths if not _check(path, runtime_path)]
    return 1 if faulty else 0


def run(
    path: str,
    specs: Sequence[str],
    tags: Sequence[str],
    replace: bool,
    dry_run: bool,
    store: StoreAddress,
    source: str | None = None,
    runtime_path: str | None = None,
) -> int:
    """Run a manifest's job, or print its objects. Return the exit code. `source` is read in place of `path`."""
    manifest = choice.choose(source or path, runtime_path)
    settings = Settings.load()
    options = cluster_options(manifest, specs, settings) if specs or dry_run else None
    # A dry run needs no cluster, unless only that can have the runtime.
    is_offline = not specs or (dry_run and (manifest.runtime or runtimes.built_in(manifest.written)))
    manifest = with_runtime(manifest, None if is_offline else options)
    # What is unsupported is refused later, or does not matter where the job runs.
    unsupported = {problem.path for problem in manifest.kind.unsupported(manifest.job())}
    for warning in manifest.warnings:
        if warning.path not in unsupported:
            click.echo(f"Warning: {manifest.where}: {warning}", err=True)
    if options and dry_run:
        from gangflow.manifests.run.cluster.control import objects_of

        if manifest.runtime:
            click.echo(f"{manifest.title} uses {manifest.runtime}.", err=True)
        objects = objects_of(manifest, options.namespace)
        click.echo(yaml.dump_all(objects, Dumper=_Dumper, explicit_start=True, sort_keys=False), nl=False)
        return 0
    manifest_run = ManifestRun(manifest, options, replace, settings, store)
    manifest_run.record_start(path, specs, tags, runtime_path)
    return run_in_terminal(manifest_run, Terminal())


class _Dumper(yaml.SafeDumper):
    """Writes a shared object out each time, with no anchors."""

    def ignore_aliases(self, data: object) -> bool:
        return True


def _check(path: str, runtime_path: str | None) -> bool:
    try:
        documents = choice.load(path)
    except GangflowError as error:
        click.echo(f"Error: {error}", err=True)
        return False
    verdicts = [_check_document(document, documents, runtime_path) for document in documents]
    return all(verdicts)


def _check_document(document: catalog.Document, beside: list[catalog.Document], runtime_path: str | None) -> bool:
    verdict = "is valid" if document.kind or document.is_runtime else "is not a job, and is not checked"
    if document.is_valid and isinstance(document.kind, TrainJob):
        try:
            runtime, problems = runtimes.examine(document, beside, runtime_path)
        except GangflowError as error:
            click.echo(f"Error: {error}", err=True)
            return False
        document = document._replace(problems=document.problems + problems)
        verdict += f", with {runtime}" if runtime else ", but is not checked against its runtime"
    for problem in document.problems:
        click.echo(f"{'Warning' if problem.is_warning else 'Error'}: {document.where}: {problem}", err=True)
    if document.is_valid:
        click.echo(f"{document.where}: {document.title} {verdict}.")
    return document.is_valid
