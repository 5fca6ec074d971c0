"""The names of Metaflow's that gangflow lacks, and what to use in their place."""

_INSTEAD = {
    "batch": "Use @kubernetes, which takes the same sizes",
    "trigger": "Use @trigger_on_finish or @schedule, or start a run with `argo-workflows trigger`",
    "namespaced_event_name": "Use @trigger_on_finish",
    "FlowMutator StepMutator": "Give the decorators with --with, or their arguments with a Config",
    "user_step_decorator UserStepDecorator USER_SKIP_STEP": "Put a plain Python decorator below @step",
    "Deployer NBDeployer DeployedFlow": "Use the commands `argo-workflows create` and `trigger`, or `gangflow deploy`",
    "inspect_spin": "Use `resume STEP`, and read its results with Run",
    "airflow_s3_key_sensor airflow_external_task_sensor": "Use @schedule or @trigger_on_finish",
    "package_sources": "Keep the code in the flow's folder, or install it with @pypi",
    "profile": "Use time.perf_counter(), or a profiler",
    "requirements_txt_parser pyproject_toml_parser": "Use --environment=uv, or list the packages in @pypi",
    "conda_environment_yml_parser": "List the packages in @conda",
    "yaml_parser": 'Use parser="yaml.safe_load"',
    "JSONTypeClass": "Use JSONType",
}
# Metaflow has these only with an extension, so a flow may be ready for their import to fail.
OF_EXTENSIONS = {
    "model": "Use current.checkpoint, or an artifact",
    "huggingface_hub": "Use current.checkpoint, or an artifact",
    "torchrun": "Use @parallel(nproc_per_node=...), or `gangflow run train.py`",
}
COMMANDS = {
    "batch": "Use `kubernetes`",
    "step-functions": "Use `argo-workflows` or `deploy`",
    "airflow": "Use `argo-workflows` or `deploy`",
    "spin": "Use `resume STEP`",
    "output-dot": "Use `show`, or the graph on a default @card",
    "output-raw": "Use `show`",
    "package": "Use the client's Run.code",
    "version": "Use `gangflow --version`",
    "help": "Use --help",
}


class NotOffered(ImportError):
    """A name of Metaflow's is not offered. It is no AttributeError, whose message `from ... import` would drop."""


def refusal(name: str) -> Exception:
    """Return the error to raise for a name that the package lacks."""
    for names, instead in (_INSTEAD | OF_EXTENSIONS).items():
        if name in names.split():
            return NotOffered(f"gangflow does not offer Metaflow's '{name}'. {instead}.")
    return AttributeError(f"module 'gangflow' has no attribute '{name}'")
