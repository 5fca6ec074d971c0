"""What each step needs, worked out from its decorators, `--with` and the settings before anything runs."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gangflow.core import debug, main_file, secrets, values
from gangflow.core.gang import WORKER, FailurePolicy, Packages, RendezvousSpec, Role
from gangflow.core.records import ResourceRequest
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.flow import options
from gangflow.flow.decorators import Use, uses
from gangflow.flow.graph import Graph, Node
from gangflow.gang import frameworks
from gangflow.gang.backends import registry
from gangflow.runner import debug_log, envs, s3_access

if TYPE_CHECKING:
    from gangflow.core.pod import Pod

RETRIES = 3
GRACE_SECONDS = 30.0
START_SECONDS = 1800.0
_LEAST_HANG_SECONDS = 3  # a heartbeat comes once a second, and its news may be a second old
_FOR_S3_HELPER = ("DATATOOLS_S3ROOT", "DATASTORE_SYSROOT_S3", "S3_ENDPOINT_URL")


class StepPlan(NamedTuple):
    """What one step needs. Its role says which back end runs it."""

    node: Node
    options: options.Options
    pod: "Pod | None"
    policy: FailurePolicy
    environment: dict[str, str]
    gpus: int
    packages: Packages | None = None

    def role(self, nodes: int = 1) -> Role:
        return Role("main", nodes, self.pod, self.gpus if self.node.has("parallel") else 0)

    @property
    def is_code_shipped(self) -> bool:
        """Whether its tasks do not see the launcher's files."""
        return registry.for_roles([self.role()]).is_code_shipped


class Plan(NamedTuple):
    """A flow's graph, the plan of each step, and what to tell the user about them."""

    graph: Graph
    steps: dict[str, StepPlan]
    notices: list[str]


def plan_steps(
    graph: Graph,
    configs: Mapping[str, Any],
    specs: Sequence[str],
    settings: Settings,
    local: bool,
    of_flow: options.Options | None = None,
    of_project: Packages | None = None,
) -> Plan:
    """Plan every step. `specs` are those of `--with`, strongest first; a decorator in the source beats them all."""
    added: dict[str, Use] = {}
    for use in map(options.parse_spec, specs):
        added.setdefault(use.name, use)
    notices = []
    if settings.get("DEFAULT_METADATA", values.text) != "local":
        notices.append("gangflow needs no metadata service, and leaves yours alone. Its runs are kept in the store.")
    for name, use in added.items():
        overruled = [node.name for node in graph.nodes.values() if node.has(name)]
        if overruled and use.arguments:
            notices.append(f"--with {name} is overruled by @{name} in the source, on: {', '.join(overruled)}.")
    steps = {}
    for node in graph.nodes.values():
        chosen = options.of_step(node.decorators, configs, node.where)
        extra = [use for name, use in added.items() if name not in chosen]
        chosen |= options.of_step(extra, configs, f"{node.where}, by --with")
        step = _plan_step(node, chosen, settings, local, notices)
        steps[node.name] = step._replace(packages=envs.of_step(chosen, of_flow or {}, of_project))
    return Plan(graph, steps, list(dict.fromkeys(notices)))


def with_hold(plan: Plan, seconds: float) -> Plan:
    """Return the plan with a hold after each failure that would end the run, which one under `@catch` does not."""
    steps = dict(plan.steps)
    for name, step in plan.steps.items():
        if seconds and "catch" not in step.options:
            steps[name] = step._replace(policy={**step.policy, "hold": seconds})
    return plan._replace(steps=steps)


def _plan_step(node: Node, chosen: options.Options, settings: Settings, local: bool, notices: list[str]) -> StepPlan:
    """Check a step's options, and return its plan but for its packages."""
    pod = None
    gpus = chosen.get("resources", {}).get("gpu", 0)
    if "kubernetes" in chosen:
        # With --local the pod's options are still checked, and its GPUs still count.
        described = pod_of(node.where, chosen, settings, [] if local else notices)
        gpus = described.gpu
        pod = None if local else described
    if "catch" in chosen and node.transition in ("foreach", "gang", "switch"):
        raise node.error(f"cannot have @catch: after a failure its {node.transition} would have nothing to go by.")
    if "timeout" in chosen and not any(chosen["timeout"].values()):
        raise node.error("has a @timeout of no length. Give seconds, minutes, hours or stall_timeout.")
    if "parallel" in chosen:
        wiring_of(node, chosen, pod, 1)  # only to check it
    environment = chosen.get("environment", {}).get("vars", {})
    if pod:
        environment = _passed_on(settings) | environment
    if "secrets" in chosen:
        try:
            chosen["secrets"] = secrets.completed(chosen["secrets"], settings)
        except ValueError as error:
            raise GangflowError(f"{node.where}, @secrets: {error}") from None
    debug.hide(secrets.inline_values(chosen.get("secrets")))
    debug_log.hide_credentials(environment)
    return StepPlan(node, chosen, pod, policy_of(chosen, pod, settings), environment, gpus)


def _passed_on(settings: Settings) -> dict[str, str]:
    """Return the launcher's variables that steps in pods get too."""
    own = {f"METAFLOW_{name}": settings.get(name, values.text, "") for name in _FOR_S3_HELPER}
    own |= s3_access.variables_for_helper(settings)
    own |= {name: os.environ.get(name, "") for name in ("traceparent", *main_file.VARIABLES)}
    own |= breakpoint_switch()
    return {name: value for name, value in own.items() if value}


def breakpoint_switch() -> dict[str, str]:
    """Return PYTHONBREAKPOINT for pods, if it turns `breakpoint()` off. A debugger that it names may not be there."""
    return {"PYTHONBREAKPOINT": "0"} if os.environ.get("PYTHONBREAKPOINT") == "0" else {}


def wiring_of(node: Node, chosen: options.Options, pod: "Pod | None", nodes: int) -> RendezvousSpec:
    """Return how the ranks of a `@parallel` step find each other."""
    given = chosen["parallel"]
    port = given.get("master_port") or (pod.port if pod else None)
    try:
        wiring = frameworks.wiring(given.get("framework", "torch"), {WORKER: nodes}, port)
    except GangflowError as error:
        raise GangflowError(f"{node.where}, @parallel: {error}") from None
    others = sorted(wiring["roles"].keys() - {WORKER})
    if others:
        raise node.error(f"has only workers, and {wiring['name']} needs a {others[0]}. Use `gangflow run`.")
    return wiring


def pod_of(where: str, chosen: options.Options, settings: Settings, notices: list[str]) -> "Pod":
    """Return the pod for the chosen options, and add to `notices` what the user should know about it."""
    from gangflow.core.pod import resolve  # a local run does not pay for the import

    try:
        pod, more = resolve(chosen["kubernetes"], chosen.get("resources"), settings)
    except ValueError as error:
        # In `--with`, the second of several pairs reads as an argument.
        pairs = [key for key, value in chosen["kubernetes"].items() if isinstance(value, str) and "=" in value]
        is_split = pairs and "there is no argument" in str(error)
        hint = f' For several pairs, write {pairs[0]}={{"a":"b","c":"d"}}.' if is_split else ""
        raise GangflowError(f"{where}, @kubernetes: {error}{hint}") from None
    notices += more
    return pod


def policy_of(chosen: options.Options, pod: "Pod | None", settings: Settings) -> FailurePolicy:
    retry = chosen.get("retry", {})
    timeout = chosen.get("timeout", {})
    limit = timeout.get("seconds", 0) + 60 * timeout.get("minutes", 0) + 3600 * timeout.get("hours", 0)
    minutes = retry.get("minutes_between_retries")
    wait = None
    if minutes is not None:
        wait = 60 * minutes if pod else 0  # nobody waits minutes at a laptop
    grace = settings.get("KUBERNETES_TERMINATION_GRACE_PERIOD", values.duration, GRACE_SECONDS)
    return {
        "retries": retry.get("times", RETRIES) if "retry" in chosen else 0,
        "wait": wait,
        "disruptions": retry.get("disruptions", settings.get("DISRUPTIONS", values.count)),
        "since": 0,
        "timeout": limit or None,
        "stall_timeout": timeout.get("stall_timeout") or settings.get("STALL_TIMEOUT", values.duration, 0) or None,
        "hang_after": settings.get("HANG_AFTER", _hang_after),
        "start_timeout": pod.start_timeout if pod else START_SECONDS,
        "grace": pod.termination_grace_period if pod else grace,
        "keep_warm": pod.keep_warm if pod else 0,
        "pdb": settings.get("PDB", values.boolean),
        "debugger_wait": settings.get("DEBUGGER_WAIT", values.positive_duration),
    }


def _hang_after(value: object) -> float:
    seconds = values.duration(value)
    if 0 < seconds < _LEAST_HANG_SECONDS:
        raise values.refuse(value, f"{_LEAST_HANG_SECONDS} s or more, or 0 to turn the search for hangs off")
    return seconds


def resource_request(role: str, nodes: int, pod: "Pod | None", resources: Mapping[str, Any]) -> ResourceRequest:
    """Return what a role asks for, as a run's record keeps it for the summary."""
    cpu = pod.cpu if pod else resources.get("cpu")
    memory = pod.memory if pod else resources.get("memory")
    return {
        "role": role,
        "nodes": nodes,
        "cpu": cpu.amount if cpu else None,
        "memory": memory.amount if memory else None,
    }


def flow_options(flow: type, configs: Mapping[str, Any]) -> options.Options:
    """Return the options of the flow's class decorators. A subclass's decorator replaces its base's."""
    chosen: options.Options = {}
    for base in reversed(flow.__mro__):
        chosen |= options.of_flow(uses(base), configs, base.__name__)
    if "project" in chosen and "name" not in chosen["project"]:
        raise GangflowError(f'{flow.__name__}, @project: it needs a name, as in @project(name="sensors").')
    return chosen


def project_of(
    flow: str, declared: Mapping[str, Any], user: str, branch: str | None, production: bool
) -> dict[str, Any]:
    """Return what `@project` adds to `current`."""
    if branch and declared.get("branch"):
        raise GangflowError("The branch is given both in @project and as --branch. Keep one.")
    given = [Use("project", {"branch": branch})]
    branch = options.of_flow(given, {}, flow)["project"].get("branch") or declared.get("branch")
    production = production or declared.get("production", False)
    name = _branch_name(branch, user, production)
    return {
        "project_name": declared["name"],
        "branch_name": name,
        "project_flow_name": f"{declared['name']}.{name}.{flow}",
        "is_production": production,
        "is_user_branch": not production and not branch,
    }


def _branch_name(branch: str | None, user: str, production: bool) -> str:
    if production:
        return f"prod.{branch}" if branch else "prod"
    return f"test.{branch}" if branch else f"user.{user}"
