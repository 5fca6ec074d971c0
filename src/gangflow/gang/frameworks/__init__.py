"""Tells each training framework about its gang, through variables.

A framework is one module, here or behind an entry point. It has `environment(member)`, and may have:

- `defaults(member)`: variables that give way to those of the shell or the image;
- `ROLES`: their names, in the order of ranks; `NEEDED`, those that get one node unless told; `SINGLE`, at most one;
- `awaited(roles)`: the roles whose exit ends the job, if the others never exit by themselves.

Variables that a manifest's pods get too come from a function of plain values, which the manifest's kind also calls.
"""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

from gangflow.core.addresses import host_and_port
from gangflow.core.gang import WORKER, RendezvousSpec
from gangflow.exception import GangflowError, nearest
from gangflow.gang import replicas

ENTRY_POINTS = "gangflow.frameworks"


class Member(NamedTuple):
    """One rank's place in its gang. The lists are by rank."""

    rank: int
    roles: list[str]
    addresses: list[str]
    ports: list[int]  # each is free at its address, and new for each attempt
    nproc_per_node: int
    run: str
    attempt: int
    retries: int

    @property
    def size(self) -> int:
        return len(self.roles)

    @property
    def nodes(self) -> int:
        return self.size // self.nproc_per_node

    @property
    def node(self) -> int:
        return self.rank // self.nproc_per_node

    @property
    def local_rank(self) -> int:
        return self.rank % self.nproc_per_node

    @property
    def role(self) -> str:
        return self.roles[self.rank]

    @property
    def role_rank(self) -> int:
        return self.rank - self.roles.index(self.role)

    def endpoint(self, rank: int) -> str:
        """Return that rank's `address:port`, with an IPv6 address in brackets."""
        return host_and_port(self.addresses[rank], self.ports[rank])


def wiring(name: str, asked: Mapping[str, int], port: int | None = None) -> RendezvousSpec:
    """Describe a gang with that many nodes in each role. Raise if the framework has no such gang."""
    name = name.strip().lower()
    module, source = _find(name)
    known = getattr(module, "ROLES", (WORKER,))
    for role, count in asked.items():
        if role not in known:
            raise GangflowError(f"The framework {name} has no role '{role}'. {nearest(role, known)}")
        if count > 1 and role in getattr(module, "SINGLE", ()):
            raise GangflowError(f"The framework {name} takes one {role}, not {count}.")
        if not count and role in getattr(module, "NEEDED", ()):
            raise GangflowError(f"The framework {name} needs a {role}. Give it 1 or more.")
    counts = {**dict.fromkeys(getattr(module, "NEEDED", ()), 1), **asked}
    roles = {role: counts[role] for role in known if counts.get(role)}
    ending = module.awaited(roles) if hasattr(module, "awaited") else roles
    awaited = [role for role in ending if role in roles]
    if not awaited:
        raise GangflowError(f"No node would do the work, so the job could never end. Give it a {WORKER}.")
    return {"name": name, "source": source, "roles": roles, "awaited": awaited, "port": port}


def variables(rendezvous: RendezvousSpec, member: Member) -> tuple[dict[str, str], dict[str, str]]:
    """Return a rank's variables: those to set, and those to set where absent."""
    if "job" in rendezvous:
        own = replicas.environment(rendezvous["job"], member.rank, member.addresses, member.ports[0])
        return own, defaults(rendezvous, member)
    module = _load(rendezvous["name"], rendezvous["source"])
    return _as_text(module.environment(member)), defaults(rendezvous, member)


def defaults(rendezvous: RendezvousSpec, member: Member) -> dict[str, str]:
    """Return the variables to set for a rank where they are absent."""
    if "job" in rendezvous:
        return rendezvous["job"]["defaults"]
    module = _load(rendezvous["name"], rendezvous["source"])
    return _as_text(module.defaults(member)) if hasattr(module, "defaults") else {}


def built_in() -> list[str]:
    return [found.name for found in pkgutil.iter_modules(__path__)]


@functools.cache
def _load(name: str, source: str | None) -> ModuleType:
    if not source:
        return importlib.import_module(f"{__name__}.{name}")
    module = ModuleType(name)
    exec(source, vars(module))
    return module


def _as_text(variables: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in variables.items()}


def _find(name: str) -> tuple[ModuleType, str | None]:
    """Return a framework's module, and its source if it is another package's, which a pod's image need not have."""
    ours = built_in()
    if name in ours:
        return _load(name, None), None
    from importlib.metadata import entry_points

    others = entry_points(group=ENTRY_POINTS)
    if name not in others.names:
        raise GangflowError(f"There is no framework '{name}'. {nearest(name, {*ours, *others.names})}")
    module = others[name].load()
    if not inspect.ismodule(module) or not hasattr(module, "environment"):
        raise GangflowError(f"The entry point of the framework {name} must name a module with environment(member).")
    source = inspect.getsource(module)
    try:
        _load(name, source)
    except ImportError as error:
        raise GangflowError(f"The framework {name} must stand alone, as it is sent to pods: {error}.") from None
    return module, source
