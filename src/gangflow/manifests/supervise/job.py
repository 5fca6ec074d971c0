"""A job as a gang sees it, whichever kind it was written in."""

from collections.abc import Mapping
from typing import NamedTuple

from gangflow.kube.objects import Object
from gangflow.manifests.schema import Problem

USUAL_RETRIES = 6  # a Job's back-off limit, for a job that restarts its pods and sets none
NO_DEADLINE = "a gang has no deadline over all its attempts. Remove this, and give --timeout, which limits each."
NOT_RESUMED = "with no queue, nothing would resume the gang. Remove this."


class JobRole(NamedTuple):
    """The replicas of a job that share a pod template."""

    name: str
    path: str  # of the template, for messages
    replicas: int
    template: Object
    main: str  # the container's name
    variables: list[Object]  # that the controller puts after the container's own, with references for what varies
    ports: list[Object]
    marks: Mapping[str, str]  # the labels and annotations that the controller adds, with references too
    deciding: int  # how many of its first replicas must succeed
    is_server: bool  # it never ends by itself
    finishing: float | None = None  # the seconds that it gets after the job's success; None sets no limit
    restart_policy: str = "OnFailure"


class Job(NamedTuple):
    """What a manifest asks for. Its roles are in the order of ranks."""

    roles: list[JobRole]
    hosts: list[str]  # by rank, the name that the kind promises
    metadata: Object  # with the labels and annotations of the whole
    retries: int
    least: int  # replicas with which it can run
    ttl: int | None
    is_jax: bool
    problems: list[Problem]  # what a gang cannot honour


def reference(name: str) -> str:
    return f"$({name})"
