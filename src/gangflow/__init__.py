"""Run flows, training scripts and job manifests as gangs of processes, on a laptop or on any Kubernetes cluster."""

import importlib
from typing import TYPE_CHECKING

from gangflow.exception import (
    CallFailed,
    GangflowError,
    MissingInMergeArtifactsException,
    TimeoutException,
    UnhandledInMergeArtifactsException,
)
from gangflow.flow.config import Config, ConfigValue, config_expr
from gangflow.flow.current import current
from gangflow.flow.decorators import (
    card,
    catch,
    checkpoint,
    conda,
    conda_base,
    environment,
    exit_hook,
    kubernetes,
    parallel,
    project,
    pypi,
    pypi_base,
    pytorch_parallel,
    resources,
    retry,
    schedule,
    secrets,
    step,
    timeout,
    trigger_on_finish,
)
from gangflow.flow.flowspec import FlowSpec
from gangflow.flow.parameters import IncludeFile, JSONType, Parameter

# By module, the names that are imported on first use. Most flows use none, and each would delay their start.
_LAZY = {
    "client": "DataArtifact Flow Metaflow Run Step Task default_metadata default_namespace get_metadata get_namespace "
    "metadata namespace",
    "client.call": "call returned",
    "client.notebook": "NBRunner",
    "client.runner": "Runner",
    "client.s3": "S3",
    "flow.parallel_map": "parallel_imap_unordered parallel_map",
    "client.submission": "Outcome Submission submit",
    "gang.frameworks": "Member",
    "core.events": "Event",
    "core.script": "Script",
}

if TYPE_CHECKING:
    from gangflow.client import (
        DataArtifact,
        Flow,
        Metaflow,
        Run,
        Step,
        Task,
        default_metadata,
        default_namespace,
        get_metadata,
        get_namespace,
        metadata,
        namespace,
    )
    from gangflow.client.call import call as call
    from gangflow.client.call import returned as returned
    from gangflow.client.notebook import NBRunner
    from gangflow.client.runner import Runner
    from gangflow.client.s3 import S3
    from gangflow.client.submission import Outcome, Submission, submit
    from gangflow.core.events import Event
    from gangflow.core.script import Script
    from gangflow.flow.parallel_map import parallel_imap_unordered, parallel_map
    from gangflow.gang.frameworks import Member
else:

    def __getattr__(name: str) -> object:
        for module, names in _LAZY.items():
            if name in names.split():
                return getattr(importlib.import_module(f"gangflow.{module}"), name)
        from gangflow.flow.not_offered import refusal

        raise refusal(name)

    def __dir__() -> list[str]:
        return [*__all__, "call", "returned"]


# It lacks `call` and `returned`: they need cloudpickle, which a flow that imports `*` in a pod does not have.
__all__ = [
    "S3",
    "CallFailed",
    "Config",
    "ConfigValue",
    "DataArtifact",
    "Event",
    "Flow",
    "FlowSpec",
    "GangflowError",
    "IncludeFile",
    "JSONType",
    "Member",
    "Metaflow",
    "MissingInMergeArtifactsException",
    "NBRunner",
    "Outcome",
    "Parameter",
    "Run",
    "Runner",
    "Script",
    "Step",
    "Submission",
    "Task",
    "TimeoutException",
    "UnhandledInMergeArtifactsException",
    "card",
    "catch",
    "checkpoint",
    "conda",
    "conda_base",
    "config_expr",
    "current",
    "default_metadata",
    "default_namespace",
    "environment",
    "exit_hook",
    "get_metadata",
    "get_namespace",
    "kubernetes",
    "metadata",
    "namespace",
    "parallel",
    "parallel_imap_unordered",
    "parallel_map",
    "project",
    "pypi",
    "pypi_base",
    "pytorch_parallel",
    "resources",
    "retry",
    "schedule",
    "secrets",
    "step",
    "submit",
    "timeout",
    "trigger_on_finish",
]
