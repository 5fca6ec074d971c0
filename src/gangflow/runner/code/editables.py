"""Finds what the user's Python imports from the user's own folders: editable installs, and PYTHONPATH.

It reads the files that installers leave in site-packages, and runs none of them.
"""

import ast
import json
import os
import re
import site
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gangflow.core import debug
from gangflow.core.gang import Imports
from gangflow.runner.code.listing import absolute, is_under

if TYPE_CHECKING:
    from importlib.metadata import Distribution


class Installed(NamedTuple):
    """An editable project."""

    folder: str
    info: str  # the name of its .dist-info
    files: dict[str, str]  # the texts in the .dist-info, by name


class Editables(NamedTuple):
    """What Python imports from the user's own folders, with absolute paths on this machine."""

    pythonpath: list[str]
    folders: list[str]
    modules: dict[str, str]
    projects: list[Installed]

    def paths(self) -> list[str]:
        return [*self.pythonpath, *self.folders, *self.modules.values()]

    def search_path(self) -> list[str]:
        """Return folders that give the same imports when they are on `sys.path`."""
        named = [path for name, path in self.modules.items() if os.path.basename(path).removesuffix(".py") == name]
        return list(dict.fromkeys([*self.pythonpath, *self.folders, *map(os.path.dirname, named)]))

    def over(self, other: "Editables") -> "Editables":
        """Return both together. These win where they disagree."""
        return Editables(
            list(dict.fromkeys([*self.pythonpath, *other.pythonpath])),
            list(dict.fromkeys([*self.folders, *other.folders])),
            other.modules | self.modules,
            [*self.projects, *other.projects],
        )

    def imports(self, place: Callable[[str], str | None]) -> Imports | None:
        """Return the imports at the paths that `place` gives, and without those for which it gives none."""
        places = {}
        for path in self.paths():
            in_pods = place(path)
            if in_pods:
                places[path] = in_pods
        imports: Imports = {
            "pythonpath": [places[path] for path in self.pythonpath if path in places],
            "folders": [places[path] for path in self.folders if path in places],
            "modules": {name: places[path] for name, path in self.modules.items() if path in places},
            "distributions": {},
        }
        names = set()
        for project in self.projects:
            name = project.info.partition("-")[0]
            if name not in names and any(is_under(path, [project.folder]) for path in places):
                imports["distributions"][project.info] = project.files
                names.add(name)
        return imports if places else None


NONE = Editables([], [], {}, [])


def find(sites: Sequence[Path], pythonpath: str) -> Editables:
    """Return the editable installs of those site-packages folders, and the entries of `pythonpath`.

    The first of `sites` is the strongest. gangflow is left out, since pods get the launcher's own.
    """
    found = _without_projects(sites, pythonpath)
    for folder, project in _projects(sites, found.folders):
        if project.metadata["Name"] not in (None, "gangflow"):
            found.projects.append(_installed(folder, project))
    return found


def search_path(pythonpath: str) -> list[str]:
    """Return the user's own folders that this Python imports from. It reads no metadata, and so is quick."""
    return _without_projects(sites_of([]), pythonpath).search_path()


def _without_projects(sites: Sequence[Path], pythonpath: str) -> Editables:
    folders: list[str] = []
    modules: dict[str, str] = {}
    for file in _matching(sites, "*.pth"):
        for line in map(str.strip, _text(file).splitlines()):
            if line.startswith(("import ", "import\t")):
                modules = _mapped(file.parent, line) | modules
            elif Path(line).name.startswith("__editable__.") and (file.parent / line).is_dir():
                modules = _linked(file.parent / line) | modules
            elif line and not line.startswith("#") and (file.parent / line).is_dir():
                folders.append(absolute(file.parent / line))
    folders = [folder for folder in dict.fromkeys(folders) if not _is_ours(folder)]
    modules.pop("gangflow", None)
    entries = [absolute(entry) for entry in pythonpath.split(os.pathsep)] if pythonpath else []
    return Editables(list(dict.fromkeys(entries)), folders, modules, [])


def sites_of(prefixes: Sequence[str | Path | None]) -> list[Path]:
    """Return the site-packages of those environments, and then of this Python."""
    environments = [Path(prefix) for prefix in prefixes if prefix]
    found = list(_matching(environments, "lib/python*/site-packages"))
    if site.ENABLE_USER_SITE:
        found.append(Path(site.getusersitepackages()))
    found += map(Path, site.getsitepackages())
    return list(dict.fromkeys(found))


def _matching(folders: Sequence[Path], pattern: str) -> Iterator[Path]:
    for folder in folders:
        yield from sorted(folder.glob(pattern))


def _installed(folder: str, project: "Distribution") -> Installed:
    """Return the project with its metadata, less passwords and the description, which is often a whole README."""
    name = re.sub(r"[-_.]+", "_", project.metadata["Name"]).lower()
    headers = (project.read_text("METADATA") or project.read_text("PKG-INFO") or "").partition("\n\n")[0]
    if re.search(r"://\S+@", headers):
        from gangflow.gang.envs.pypi import without_logins

        headers = "\n".join(map(without_logins, headers.splitlines()))
    files = {"METADATA": f"{headers.rstrip()}\n"}
    for file in ("entry_points.txt", "top_level.txt"):
        text = project.read_text(file)
        if text:
            files[file] = text
    return Installed(folder, f"{name}-{project.version}.dist-info", files)


def _projects(sites: Sequence[Path], folders: Sequence[str]) -> Iterator[tuple[str, "Distribution"]]:
    """Yield the folder and the metadata of each editable project."""
    from importlib.metadata import PathDistribution  # it is slow to import, and a local run has no need

    for record in _matching(sites, "*.dist-info/direct_url.json"):
        try:
            origin = json.loads(_text(record))
        except ValueError as error:
            debug.log("%s is not JSON: %s", record, error)
            continue
        if origin.get("dir_info", {}).get("editable"):
            folder = urllib.parse.unquote(urllib.parse.urlsplit(origin["url"]).path)
            yield absolute(folder), PathDistribution(record.parent)
    for folder in folders:  # `setup.py develop` leaves the metadata beside the source, where git ignores it
        for file in sorted(Path(folder).glob("*.egg-info/PKG-INFO")):
            yield folder, PathDistribution(file.parent)


def _mapped(folder: Path, line: str) -> dict[str, str]:
    """Return the modules of the finder that a .pth line imports: setuptools', or that of the `editables` library."""
    name = re.split(r"[\s;,]+", line)[1]
    source = _text(folder / f"{name}.py")
    found: dict[str, str] = {}
    mapping = re.search(r"(?m)^MAPPING\b.*?= *(\{.*\})$", source)
    if name.startswith("__editable__") and mapping:
        found = ast.literal_eval(mapping[1])
    for arguments in re.findall(r"(?m)^F\.map_module(\(.*\))$", source):
        module, file = ast.literal_eval(arguments)
        found[module] = file.removesuffix("/__init__.py")
    found = {module: f"{path}.py" if os.path.isfile(f"{path}.py") else path for module, path in found.items()}
    return {module: absolute(path) for module, path in found.items()}


def _linked(tree: Path) -> dict[str, str]:
    """Return the modules of setuptools' strict mode, which is a tree of links in the project's `build` folder."""
    found = {}
    for link in tree.rglob("*.py"):
        if link.is_symlink():
            top, *below = link.relative_to(tree).parts
            target = link.resolve()
            if below:
                target = target.parents[len(below) - 1]
            found[top.removesuffix(".py")] = str(target)
    return found


def _is_ours(folder: str) -> bool:
    """Whether gangflow itself is imported from the folder."""
    return os.path.isfile(f"{folder}/gangflow/gang/agent/editable_site.py")


def _text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig", errors="surrogateescape")
    except OSError as error:
        debug.log("%s cannot be read: %s", file, error.strerror)
        return ""
