"""Describes a script as one gang."""

import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from gangflow.core import debug, values
from gangflow.core.events import Emit
from gangflow.core.gang import MAX_RANKS, WORKER, Gang, Layout, Packages, RendezvousSpec, Role, StoreAddress, TaskSpec
from gangflow.core.records import ResourceRequest, Run
from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.flow import options
from gangflow.flow.decorators import Use
from gangflow.gang import frameworks
from gangflow.gang.backends import registry
from gangflow.gang.backends.local.gpus import training_nodes, visible_gpus
from gangflow.gang.protocol import ScriptWork
from gangflow.runner import debug_log, plan
from gangflow.runner.code import editables, git
from gangflow.runner.code.listing import absolute, included_paths, is_environment
from gangflow.runner.envs import from_requirements, local_layout, lock_ahead, with_projects
from gangflow.runner.gangs import store_as_seen_from
from gangflow.runner.script.folders import ScriptFolders
from gangflow.runner.script.names import name_of
from gangflow.store.runs import RunRecords

if TYPE_CHECKING:
    from gangflow.runner.code.code_package import Request

T = TypeVar("T")


class ScriptPlan:
    """A script's command, roles, folders and packages. Making one checks all that needs no store and no cluster."""

    def __init__(self, script: Script, settings: Settings) -> None:
        self._script = script
        self._settings = settings
        self.notices: list[str] = []
        self._command, self._is_python, self.file = self._program()
        self.name = name_of(self._command, script.name)
        timeouts = {}
        if script.timeout is not None:
            timeouts["seconds"] = _parsed("--timeout", values.positive_duration, script.timeout)
        if script.stall_timeout is not None:
            timeouts["stall_timeout"] = _parsed("--stall-timeout", values.positive_duration, script.stall_timeout)
        given = {
            "retry": {"times": _parsed("--retries", values.count, script.retries)},
            "timeout": timeouts or None,
            "environment": {"vars": script.env},
            "resources": script.resources,
            "kubernetes": script.kubernetes,
        }
        uses = [Use(name, dict(arguments)) for name, arguments in given.items() if arguments is not None]
        self._options = options.of_step(uses, {}, self.name)
        self._nodes = None if script.nodes is None else _parsed("--nodes", values.size_range, script.nodes)
        if self._nodes and script.kubernetes is None and not script.roles:
            self._nodes = self._within_local_gpus(*self._nodes)
        self._spares = _parsed("--spares", values.count, script.spares)
        asked = self._asked()
        self._wiring = self._rendezvous({name: nodes for name, (nodes, _) in asked.items()})
        self.roles = tuple(
            self._role(name, nodes, asked[name][1] if name in asked else {})
            for name, nodes in self._wiring["roles"].items()
        )
        self._nproc = self._processes(script.nproc_per_node)
        self._size = sum(self._wiring["roles"].values()) * self._nproc
        slots = self._size + self._spares * self._nproc
        if slots > MAX_RANKS:
            raise GangflowError(f"That makes {slots} ranks, and a gang has at most {MAX_RANKS}.")
        if (self._spares or self._is_elastic) and len(self.roles) > 1:
            roles = " and ".join(role.name for role in self.roles)
            option = "--spares" if self._spares else "A range in --nodes"
            raise GangflowError(f"{option} is for a gang of one role, and this has {roles}. Leave it out.")
        if len(self.roles) > 1:
            self.notices.append(f"In order of rank: {', '.join(f'{r.replicas} {r.name}' for r in self.roles)}.")
        self._secrets = {name: _secret(name, script.env) for name in script.secrets}
        debug.hide(self._secrets.values())
        debug_log.hide_credentials(self._options["environment"].get("vars", {}))
        self.hold = _parsed("--hold", values.duration, script.hold or 0)
        self.include = _listed(script.include)
        self.exclude = _listed(script.exclude)
        included_paths(self.include)  # a local run refuses a wrong name too
        self.packages: Packages | None = None
        self._projects = editables.NONE
        if script.requirements:
            self.packages, self._projects = with_projects(from_requirements(Path(script.requirements)))
        self.project_folders = [project.folder for project in self._projects.projects]
        self.folders = self._folders()

    @property
    def _is_elastic(self) -> bool:
        return bool(self._nodes and self._nodes[0] < self._nodes[1])

    def request(self) -> "Request":
        """Return the request for the files that the pods need."""
        from gangflow.runner.code.code_package import Request  # a local run does not pay for the import

        return Request(self.file, self.include, self.exclude, self.folders.paths, self.project_folders)

    def editables(self) -> editables.Editables:
        """Return the editable installs of the Python that would run the command here, and of the requirements file."""
        program = None if self._is_python else shutil.which(self._command[0], path=_path(self._script))
        prefixes = [] if self._is_python else [os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX")]
        sites = editables.sites_of([program and _environment_of(program), *prefixes])
        pythonpath = self._script.env.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
        return self._projects.over(editables.find(sites, str(pythonpath)))

    def gang(self, run: Run, store: StoreAddress, layout: Layout | None = None) -> Gang:
        """Return the script's gang. `layout` is that of the files in pods, once they are stored."""
        pod = self.roles[0].pod
        is_shipped = registry.for_roles(self.roles).is_code_shipped
        command = self._command_in_pods(layout) if is_shipped else self._command
        if not is_shipped and self._projects.paths():
            layout = local_layout(self._projects)
        work: ScriptWork = {"command": command, "is_python": self._is_python, "durable": self.folders.spec()}
        environment = self._options["environment"].get("vars", {})
        if is_shipped:
            environment = plan.breakpoint_switch() | environment
        assignment: TaskSpec = {
            "flow": run["flow"],
            "run": run["id"],
            "step": self.name,
            "task": self.name,
            "lineage": "",
            "size": self._size,
            "nproc": self._nproc,
            "framework": {**self._wiring, "port": pod.port if pod else None},
            "store": store_as_seen_from(self.roles[0], store),
            "program": {
                "path": "",
                "code": run["code"] if is_shipped else None,
                "environment": environment,
                "packages": self.packages,
                "layout": layout,
            },
            "policy": plan.policy_of(self._options, pod, self._settings),
            "secrets": list(self._secrets),
            "kubernetes_secrets": [],
            "node_environments": [],
            "work": work,
        }
        if self._script.node_check is not None:
            assignment["node_check"] = _parsed("--node-check", values.shell_line, self._script.node_check)
        if self._spares:
            assignment["spares"] = self._spares
        if self._nodes and self._is_elastic:
            assignment["elastic"] = list(self._nodes)
        if self.hold:
            assignment["policy"]["hold"] = self.hold
        about = {"flow_name": run["flow"], "run_id": run["id"], "user": run["user"]}
        return Gang(self.roles, assignment, about, self._secrets)

    def resource_requests(self) -> list[ResourceRequest]:
        resources = self._options.get("resources", {})
        return [plan.resource_request(role.name, role.replicas, role.pod, resources) for role in self.roles]

    def lock_packages(self, records: RunRecords, emit: Emit) -> None:
        lock_ahead([(self.packages, role) for role in self.roles], records, emit)

    def place_in_pods(self, path: Path) -> str:
        """Return where the script lies in a package that has no layout, and so holds only the script's folder."""
        return path.name

    def _program(self) -> tuple[list[str], bool, Path | None]:
        return _command(self._script)

    def _rendezvous(self, roles: dict[str, int]) -> RendezvousSpec:
        return frameworks.wiring(self._script.framework, roles)

    def _folders(self) -> ScriptFolders:
        return ScriptFolders(self._script, self.roles)

    def _command_in_pods(self, layout: Layout | None) -> list[str]:
        """Return the command for pods. The absolute paths of the script and of --include are rewritten."""
        command = list(self._command)
        if self.file and (self.file.is_absolute() or not layout):
            place = os.path.relpath(absolute(self.file)) if layout else self.place_in_pods(self.file)
            at = next(number for number, word in enumerate(command) if Path(word) == self.file)
            is_program = at == 0 and not self._is_python
            command[at] = f"./{place}" if is_program or place.startswith("-") else place
        if not self._is_python and os.path.isfile(command[0]) and _environment_of(command[0]):
            command[0] = os.path.basename(command[0])  # no environment travels
        if not layout:
            return command
        line = " ".join(command)
        for path in (path for path in included_paths(self.include) if path in line):
            there = os.path.normpath(os.path.join(layout["root"], layout["folder"], os.path.relpath(path)))
            pattern = re.compile(rf"(?:^|(?<==)){re.escape(path)}(?=/|$)")
            command = [there.join(pattern.split(word)) for word in command]
        return command

    def _processes(self, given: int | str) -> int:
        """Return a node's number of ranks. torchrun's words go by what the workers ask for, or else by this machine."""
        word = str(given).strip().lower()
        if word not in ("gpu", "cpu", "auto"):
            try:
                return values.at_least_one(given)
            except ValueError as error:
                raise GangflowError(f"--nproc-per-node: {error} It may also be gpu, cpu or auto.") from None
        role = next((role for role in self.roles if role.name == WORKER), self.roles[0])
        gpus = role.gpus if role.pod or role.gpus or word == "cpu" else self._local_gpus_per_node()
        if word == "gpu" and not gpus:
            fix = "Give the pods some, as in --with kubernetes:gpu=8" if role.pod else "Use auto, or a number"
            raise GangflowError(f"--nproc-per-node gpu: {'a pod' if role.pod else 'this machine'} has no GPU. {fix}.")
        if gpus and word != "cpu":
            return gpus
        cpu = role.pod.cpu if role.pod else self._options.get("resources", {}).get("cpu")
        if cpu:
            return max(1, int(cpu.amount))
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    def _within_local_gpus(self, least: int, most: int) -> tuple[int, int]:
        """Return the range of nodes, without those that this machine has no GPUs for."""
        goes_by_gpus = str(self._script.nproc_per_node).strip().lower() in ("gpu", "auto")
        each = self._options.get("resources", {}).get("gpu") or int(goes_by_gpus)
        count = len(visible_gpus()) if each and least < most else 0
        if not count or count >= each * most:
            return least, most
        if count >= each * least:
            self.notices.append(f"This machine has GPUs for {count // each} of the {most} nodes.")
        return least, max(count // each, least)

    def _local_gpus_per_node(self) -> int:
        """Return a node's share of this machine's GPUs. It is 1 if they are fewer than the nodes, which share them."""
        count = len(visible_gpus())
        return max(count // training_nodes(self.roles), 1) if count else 0

    def _asked(self) -> dict[str, tuple[int, dict[str, Any]]]:
        """Return, by role, its number of nodes and its own options."""
        asked = {}
        for name, given in self._script.roles.items():
            own = dict(given) if isinstance(given, Mapping) else {"nodes": given}
            asked[name.strip().lower()] = _parsed(f"--role {name}", values.count, own.pop("nodes", 1)), own
        if not self._nodes:
            return {WORKER: (1, {}), **asked}
        if WORKER in asked:
            raise GangflowError(f"--nodes and --role {WORKER} both count the workers. Keep one.")
        return {WORKER: (self._nodes[1], {}), **asked}

    def _role(self, name: str, nodes: int, own: dict[str, Any]) -> Role:
        where = f"--role {name}" if own else self.name
        shared = self._options.get("resources")
        if own:
            _refuse_what_roles_share(own, where)
        chosen = {"kubernetes": {**self._options.get("kubernetes", {}), **own}}
        if shared:  # what a role states is not lifted by what all share
            chosen["resources"] = shared | options.of_step([Use("resources", _of(own, shared))], {}, where)["resources"]
        if self._script.kubernetes is None and not own:
            return Role(name, nodes, None, chosen.get("resources", {}).get("gpu", 0))
        pod = plan.pod_of(where, chosen, self._settings, self.notices if self._script.kubernetes is not None else [])
        return Role(name, nodes, None if self._script.kubernetes is None else pod, pod.gpu)


def _refuse_what_roles_share(own: Mapping[str, Any], where: str) -> None:
    from gangflow.core.pod import WHOLE_GANG

    common = sorted(own.keys() & WHOLE_GANG)
    if common:
        raise GangflowError(f"{where}: {common[0]} is the same for all roles. Give it with --with kubernetes.")


def _command(script: Script) -> tuple[list[str], bool, Path | None]:
    """Return the command, whether its first word is for Python, and the file of the user's that it names."""
    if (
        isinstance(script.command, str)
        or not script.command
        or list(script.command) == ["-m"]
        or not str(script.command[0]).strip()
    ):
        raise GangflowError("Give a script, -m and a module, or a command, each word apart: train.py --epochs 3.")
    command = [str(word) for word in script.command]
    file = Path(command[0])
    is_python = command[0].lower().endswith(".py")
    if command[0] == "-m":
        return command, True, None
    variable = re.match(r"(\w+)=", command[0])
    if variable and not os.path.isfile(file):  # a pod would log its value
        raise GangflowError(f"The command begins by setting {variable[1]}. Give that with --env or --secret.")
    if is_python and not file.is_file():
        raise GangflowError(f"There is no script {file} in {Path.cwd()}.")
    is_own = is_python or ("/" in command[0] and _is_own_program(file))
    # In pods, and with a requirements file, a command may be there that is not here.
    is_needed_here = is_own or (script.kubernetes is None and not script.requirements)
    if not is_python and is_needed_here and not shutil.which(command[0], path=_path(script)):
        fix = f"Run it as ./{file}, after `chmod +x`" if file.is_file() else "Check its name, and PATH"
        raise GangflowError(f"There is no command {command[0]}. {fix}.")
    if is_own and not is_python:
        with file.open("rb") as program:
            if re.match(rb"\xef\xbb\xbf#!|#!.*\r$", program.readline(4096)):
                raise GangflowError(f"{file} has a BOM or CRLF line ends, which break its #! line. Save it without.")
    return command, is_python, file if is_own else _script_among(command)


def _script_among(command: list[str]) -> Path | None:
    """Return the user's script behind another program, as in `python train.py` and `bash train.sh`."""
    runs_python = re.fullmatch(r"python[\d.]*|torchrun", os.path.basename(command[0]))
    for word in command[1:]:
        is_script = word.lower().endswith((".py", ".sh")) and os.path.isfile(word)
        if is_script and (runs_python or _is_own_program(Path(word))):
            return Path(word)
    return None


def _is_own_program(file: Path) -> bool:
    """Whether it belongs to the project, and not to the system or to an environment."""
    if not file.is_file() or _environment_of(str(file)):
        return False
    return not file.is_absolute() or Path(absolute(file)).is_relative_to(git.repository_of(Path.cwd()) or Path.cwd())


def _environment_of(program: str) -> str | None:
    """Return the virtual or conda environment that a program belongs to, if any."""
    prefix = os.path.dirname(os.path.dirname(os.path.abspath(program)))
    return prefix if Path(program).parent.name == "bin" and is_environment(prefix) else None


def _listed(given: str | Sequence[str]) -> list[str]:
    return [str(path) for path in ([given] if isinstance(given, str | os.PathLike) else given or ())]


def _path(script: Script) -> str | None:
    return script.env.get("PATH") if isinstance(script.env, Mapping) else None


def _secret(name: str, env: Mapping[str, str]) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):  # do not repeat it: it may hold the value
        raise GangflowError("--secret takes the name of a variable, and no value. Export the value first.")
    if name not in os.environ or name in env:
        problem = "is also given with --env. Keep one" if name in env else "is not set here. Export it first"
        raise GangflowError(f"--secret {name} {problem}.")
    return os.environ[name]


def _of(arguments: Mapping[str, Any], names: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name in names}


def _parsed(option: str, parse: Callable[[Any], T], value: object) -> T:
    try:
        return parse(value)
    except ValueError as error:
        raise GangflowError(f"{option}: {error}") from None
