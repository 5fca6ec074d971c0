"""Which packages a step or a script asks for, from `@pypi`, `@conda`, a uv.lock or a requirements file.

The launcher resolves and installs them, for pods too, so that a pod needs no index, no installer and no credentials.

With `-e .` in a requirements file, the project's source is sent as code, and its dependencies as packages. The launcher
installs the project alone in a temporary folder, which gives its metadata and its import paths.

The installers are imported inside functions, since most runs ask for no packages.
"""

import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from gangflow.core import debug
from gangflow.core.events import Emit
from gangflow.core.gang import Layout, Packages, Project, Role
from gangflow.exception import GangflowError
from gangflow.flow.options import Options
from gangflow.gang.backends import registry
from gangflow.runner.code import editables
from gangflow.runner.code.editables import Editables
from gangflow.store.runs import RunRecords

if TYPE_CHECKING:
    from gangflow.core.pod import Pod
    from gangflow.gang.agent.envs import Platform

_NOTHING: Packages = {"conda": None, "pypi": [], "pylock": None, "python": None, "is_isolated": True, "folder": None}
_MAX_NESTING = 20  # of requirements files
_FOLDER = re.compile(r"\.+($|[/\\\[])|/|([\w.-]+(\[.*\])? *@ *)?file:")
_LOCAL_ARCHIVE = re.compile(r"(?:[\w.-]+(?:\[.*\])? *@ *)?(?:file:(?://)?)?([^:;@]+\.(?:whl|zip|tar\.gz))\b")


def of_step(step: Options, flow: Options, of_project: Packages | None) -> Packages | None:
    """Return a step's packages. Its own arguments overrule those of the class, package by package."""
    layers = {name: [flow.get(f"{name}_base"), step.get(name)] for name in ("conda", "pypi")}
    given = {name: _merged(layer for layer in both if layer is not None) for name, both in layers.items()}
    if any(arguments and arguments.get("disabled") for arguments in given.values()):
        return None
    conda = given["conda"]
    pypi = given["pypi"]
    if conda is None and pypi is None:
        return of_project
    from gangflow.gang.envs.pypi import without_logins

    return {
        **_NOTHING,
        "conda": None if conda is None else _specs(conda["packages"]),
        "pypi": [without_logins(_with_state_of_source(line)) for line in _specs(pypi["packages"] if pypi else {})],
        "python": (pypi or {}).get("python") or (conda or {}).get("python"),
    }


def _merged(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any] | None:
    merged: dict[str, Any] | None = None
    for layer in layers:
        packages = (merged["packages"] if merged else {}) | layer.get("libraries", {}) | layer.get("packages", {})
        merged = {**(merged or {}), **layer, "packages": packages}
    return merged


def _specs(packages: Mapping[str, str]) -> list[str]:
    return [_spec(name, version.strip()) for name, version in sorted(packages.items())]


def _spec(name: str, version: str) -> str:
    """Return a requirement. A version is a number, a constraint such as `>=2`, or `*` for any."""
    if version[:1].isalnum():
        return f"{name}=={version}"
    return name + version.removeprefix("*")


def _with_state_of_source(line: str) -> str:
    from gangflow.gang.envs.sources import pinned

    local = _LOCAL_ARCHIVE.match(line)
    return _with_hash(line, Path(local[1].strip())) if local else pinned(line)


def from_project(flow_file: str) -> Packages:
    """Return the packages of the uv.lock in or above the flow's folder."""
    from gangflow.gang.envs.pypi import export_lock

    folders = Path(flow_file).parents
    for folder in folders:
        if (folder / "uv.lock").is_file():
            return {**_NOTHING, "pylock": export_lock(folder), "folder": str(folder)}
    raise GangflowError(f"--environment=uv needs a uv.lock in or above {folders[0]}. Make one with `uv lock`.")


def from_requirements(file: Path) -> Packages:
    from gangflow.gang.envs.pypi import without_logins

    lines = [without_logins(line) for line in _lines(file, 0)]
    return {**_NOTHING, "pypi": lines, "is_isolated": False, "folder": str(file.absolute().parent)}


def _lines(file: Path, depth: int) -> Iterator[str]:
    """Yield a requirements file's lines and those of the files that it includes, so that any change is seen."""
    if depth > _MAX_NESTING:
        raise GangflowError(f"{file} is included {_MAX_NESTING} deep, most likely by itself. Remove that -r.")
    try:
        text = file.read_text("utf-8-sig")
    except OSError as error:
        raise GangflowError(f"The requirements file {file} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise GangflowError(f"The requirements file {file} is not UTF-8. Save it as that.") from None
    for raw in text.replace("\\\n", " ").splitlines():
        line = re.sub(r"(^|\s)#.*", "", raw).strip()
        included = re.fullmatch(r"(?:-r *|--requirement[ =]+)(?!http)(.+)", line)
        if included:
            yield from _lines(file.parent / included[1], depth + 1)
        elif line:
            yield _resolved(file, line)


def _resolved(file: Path, line: str) -> str:
    """Return a line of a requirements file, with the files or the branch that it names resolved."""
    from gangflow.gang.envs.sources import LINKS, hash_of_folder, pinned

    constraints = re.fullmatch(r"(?:-c *|--constraint[ =]+)(?!http)(.+)", line)
    if constraints:
        path = (file.parent / constraints[1]).absolute()
        return _with_hash(f"-c {path}", path)
    links = LINKS.match(line)
    if links:
        return f"{line}  # {hash_of_folder(file.parent / links[1])}"
    editable = re.fullmatch(r"(?:-e *|--editable[ =]+)(.+)", line)
    if editable:
        is_repository = re.match(r"\w+\+\w+://", editable[1])
        return pinned(editable[1]) if is_repository else _project(file, editable[1])
    if _FOLDER.match(line) and not re.search(r"\.(whl|zip|tar\.gz)\b", line):
        return _project(file, line)
    archive = _LOCAL_ARCHIVE.match(line)
    return _with_hash(line, file.parent / archive[1]) if archive else pinned(line)


def _with_hash(line: str, file: Path) -> str:
    """Add the hash of the file that a line names as a comment, so that an edit to that file gives a new lock."""
    try:
        return f"{line}  # {hashlib.sha256(file.read_bytes()).hexdigest()[:16]}"
    except OSError as error:
        debug.log("%s cannot be hashed: %s", file, error.strerror)
        return line  # uv will say what is wrong


def _project(file: Path, text: str) -> str:
    """Return `-e PATH[EXTRAS]` for a project's folder, with an absolute path. pip starts at the working folder."""
    from gangflow.gang.envs.tools import LOGIN

    named = re.fullmatch(r"(?:[\w.-]+(\[.*\])? *@ *)?(.*?)(?:#egg=[\w.-]+)?(\[[^]]*\])?", re.sub("[\"']", "", text))
    assert named
    place = unquote(re.sub("^file:(//)?", "", named[2])) if named[2].startswith("file:") else named[2]
    place = place.strip().replace("\\", "/")
    for folder in (Path(place).expanduser(), file.parent / place):
        if (folder / "pyproject.toml").is_file() or (folder / "setup.py").is_file():
            return f"-e {folder.resolve()}{named[1] or named[3] or '[]'}"
    raise GangflowError(
        f"{file} names the project {re.sub(LOGIN, '***', text)}, and that is no folder with a pyproject.toml "
        "or a setup.py. Give its path from the working folder, with nothing after its extras."
    )


def keep_locks(earlier: RunRecords, records: RunRecords) -> None:
    """Give a run the exact packages of an earlier one."""
    for name, lock in earlier.packages.read_all().items():
        records.packages[name].claim(lock)


def lock_ahead(asked: Iterable[tuple[Packages | None, Role]], records: RunRecords, emit: Emit) -> None:
    """Lock packages before the run. Those added over an image's must wait for a pod to tell what it has."""
    for wanted, role in asked:
        pod = role.pod
        is_shipped = registry.for_roles([role]).is_code_shipped
        if not wanted or (is_shipped and not wanted["is_isolated"]):
            continue
        from gangflow.gang.agent.envs import PackagesError, platform_here
        from gangflow.gang.envs.locks import lock_for
        from gangflow.gang.envs.tools import Target

        stock = re.search(r"(?:^|/)python:(3\.\d+)", pod.image or "") if pod else None
        python = stock[1] if stock else None
        platform = _likely_platform(pod, python) if pod else platform_here(wanted)
        try:
            lock_for(records, Target(wanted, platform, is_shipped), emit)
        except PackagesError as error:
            if stock or not pod:
                raise GangflowError(f"A step's packages cannot be installed: {error}") from None
            emit({"kind": "notice", "text": f"Unless {pod.image} has another Python, its step will fail: {error}"})


def _likely_platform(pod: "Pod", python: str | None) -> "Platform":
    """Guess a pod's platform. A pod that turns out otherwise asks for a lock of its own."""
    from gangflow.gang.agent.envs import GLIBC

    return {
        "machine": "aarch64" if pod.node_selector.get("kubernetes.io/arch") == "arm64" else "x86_64",
        "wheels": "unknown-linux-musl" if "alpine" in (pod.image or "") else "manylinux_{}_{}".format(*GLIBC),
        "python": f"{python or '{}.{}'.format(*sys.version_info)}.0",
        "present": {},
    }


def with_projects(wanted: Packages) -> tuple[Packages, Editables]:
    """Return the packages with each `-e` line as a project, and what those make importable."""
    from gangflow.gang.agent.envs import PackagesError
    from gangflow.gang.envs.pypi import install_editable, with_pinned_needs

    projects: list[Project] = []
    found = editables.NONE
    for line in dict.fromkeys(line for line in wanted["pypi"] if line.startswith("-e ")):
        folder, _, extras = line.removeprefix("-e ").rpartition("[")
        with tempfile.TemporaryDirectory() as site:
            try:
                install_editable(folder, site, wanted)
            except PackagesError as error:
                raise GangflowError(f"The project in {folder} cannot be installed: {error}") from None
            own = editables.find([Path(site)], "")
        found = found.over(own)
        projects += [
            {"extras": extras.removesuffix("]"), "files": with_pinned_needs(it.files)} for it in own.projects[:1]
        ]
    packages: Packages = {**wanted, "pypi": [line for line in wanted["pypi"] if not line.startswith("-e ")]}
    if projects:  # otherwise the key stays absent, since the names of stored locks derive from it
        packages["projects"] = projects
    return packages, found


def local_layout(found: Editables) -> Layout:
    """Return the layout for ranks on this machine, which find every file where it is."""
    return {
        "root": os.getcwd(),
        "folder": ".",
        "file": "",
        "imports": found.imports(str),
        "included": None,
        "aliases": {},
        "left_out": None,
    }
