"""Loads a flow's libraries in a fork server, so that its tasks need not, and in such a way that no task can tell.

- Only the flow's leading imports are loaded (`leading_imports.py`), and never a module of the user's. In doubt nothing
  is loaded.
- The fork server has each of the task's variables that a library may read as it loads, such as `OMP_NUM_THREADS` and
  `CUDA_VISIBLE_DEVICES`. It lacks only those that say where a rank stands, and a library that reads one of these is not
  loaded.
- Nor is one whose import leaves something that forks cannot share: a thread, a GPU, a connection or a temporary file.
- The libraries' random generators are seeded anew in each task, before the user's code runs.
- A task whose files or packages have changed since then starts a new interpreter instead. So does every task if the
  user has a `sitecustomize`.
"""

import contextlib
import gc
import os
import random
import site
import stat
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import PathFinder
from typing import Any

from gangflow.core import main_file
from gangflow.core.debug import ignoring
from gangflow.core.location import is_ours
from gangflow.core.settings import PREFIXES
from gangflow.gang.forkserver import leading_imports
from gangflow.gang.forkserver.leading_imports import Import, Leading

# What the built-in frameworks tell a rank about its place in the gang. Some change with each attempt.
_RANK_VARIABLES = {
    *("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NUM_NODES"),
    *("NUM_PROCESSES", "PROCESS_ID", "TF_CONFIG", "TORCH_NCCL_ASYNC_ERROR_HANDLING"),
}
_RANK_PREFIXES = ("MF_", "MASTER_", "PET_", "TORCHELASTIC_", "ROLE_", "GROUP_", "DMLC_", "COORDINATOR_", "KUBEFLOW_")
_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dxg")
_FORK_SAFE_THREADS = {b"jemalloc_bg_thd"}
_OUR_SITECUSTOMIZE = b"# gangflow's own sitecustomize"  # how those for editable installs and added packages begin
_PF_EXITING = 4  # a thread that has been joined is listed for a moment longer


class NeedsNewInterpreter(Exception):
    """This process has loaded what it should not have. A new one may load the first `usable` imports, or all."""

    def __init__(self, usable: int | None) -> None:
        self.usable = usable


def is_rank_variable(name: str) -> bool:
    return name in _RANK_VARIABLES or name.startswith(_RANK_PREFIXES)


def read_at_import(variables: Mapping[str, str]) -> dict[str, str]:
    """Return those of a task's variables that its fork server must be started with."""
    return {
        name: value for name, value in variables.items() if not (is_rank_variable(name) or name.startswith(PREFIXES))
    }


class Libraries:
    """The libraries that this process has loaded."""

    def __init__(self) -> None:
        self.environment = dict(os.environ)  # before any library changed it
        self._imports: list[Import] = []
        self._sought: set[str] = set()  # the top-level modules that those imports looked for
        self._generators: list[Any] = []
        self._packages = _stamps([*site.getsitepackages(), site.getusersitepackages()])
        self._files: dict[str, int] = {}
        self._is_customized = is_customized()

    def load(self, path: str, settings: Mapping[str, str], usable: int | None) -> None:
        """Make the leading imports of the flow at `path`. `settings` are the task's variables of ours."""
        folder = main_file.first_on_path(path)
        variables = {**os.environ, **settings}
        stands_in = bool(variables.get(main_file.METAFLOW_VARIABLE))
        wanted = []
        if not main_file.module_name(path, variables):  # or else other code of the user's runs first
            wanted = self._find(folder, lambda: leading_imports.find(path, stands_in_for_metaflow=stands_in))
        self._load(wanted[:usable], folder, usable)

    def load_script(self, folder: str, module: str | None, usable: int | None) -> None:
        """Make the leading imports of the script or module that this Python is about to run from `folder`."""
        self._sought |= {name for name in sys.modules if name in sys.stdlib_module_names}  # our own imports
        if module:
            wanted = self._find(folder, lambda: leading_imports.find_for_module(module))
        else:
            wanted = self._find(folder, lambda: leading_imports.find(sys.argv[0], stands_in_for_metaflow=False))
        wanted = [each for each in wanted[:usable] if each.module.partition(".")[0] != "gangflow"]
        if not self.are_hidden_by(folder):
            self._load(wanted, folder, usable)

    def _load(self, wanted: list[Import], folder: str, usable: int | None) -> None:
        if not _are_unchanged(self._packages) or wanted[: len(self._imports)] != self._imports:
            raise NeedsNewInterpreter(usable)
        if self.are_hidden_by(folder):
            raise NeedsNewInterpreter(usable)
        if wanted == self._imports or not can_fork():
            return
        with main_file.without_collecting():
            for each in wanted[len(self._imports) :]:
                if self.try_import(each, folder) is None:
                    raise NeedsNewInterpreter(len(self._imports))
                self._imports.append(each)
            self._generators += filter(_is_unseeded_generator, gc.get_objects())

    def are_current(self) -> bool:
        """Whether a fresh interpreter would still load the same."""
        return not self._is_customized and _are_unchanged(self._packages) and _are_unchanged(self._files)

    def are_hidden_by(self, folder: str) -> bool:
        """Whether the folder has a module that Python would take for one that the libraries have looked for."""
        return _hides(folder, self._sought)

    def renew(self) -> None:
        """Give a fork what the libraries make anew in each interpreter. Python reseeds `random` by itself."""
        tempfile.tempdir = None  # the flow may yet set TMPDIR
        if "multiprocessing" in sys.modules:
            sys.modules["multiprocessing"].current_process().authkey = os.urandom(32)
        if "logging" in sys.modules:
            vars(sys.modules["logging"])["_startTime"] = time.time_ns() if sys.version_info >= (3, 13) else time.time()
        for generator in self._generators:
            if isinstance(generator, random.Random):
                generator.seed()
            else:
                generator.__init__()
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.seed()

    def _find(self, folder: str, read: Callable[[], Leading]) -> list[Import]:
        if self._is_customized:
            return []  # other code of the user's runs first
        sys.path.insert(0, folder)
        try:
            leading = read()
        finally:
            del sys.path[0]
            sys.path_importer_cache.pop(folder, None)
        self._files = _stamps(leading.files)
        return leading.imports

    def try_import(self, wanted: Import, folder: str | None = None) -> set[str] | None:
        """Make an import, and return the variables that it read, or None if a fork could now tell."""
        before = set(sys.modules)
        descriptors = unshareable_descriptors()
        vars(tempfile)["_name_sequence"] = None  # it is made for the first temporary file
        try:
            with _noting_variables() as variables, _noting_imports() as sought:
                __import__(wanted.module, fromlist=wanted.names)
        except BaseException:  # each task will try for itself, and report the error as its own
            return None
        self._sought |= sought
        loaded = [vars(sys.modules[name]).get("__file__") for name in sought & (sys.modules.keys() - before)]
        if not all(leading_imports.is_library_file(file) or is_ours(file) for file in loaded if file):
            return None
        if folder and _hides(folder, sought):
            return None
        if any(map(is_rank_variable, variables)) or vars(tempfile)["_name_sequence"]:
            return None
        is_shareable = sys.modules.keys() == before or (unshareable_descriptors() <= descriptors and can_fork())
        return variables if is_shareable else None


def is_customized() -> bool:
    """Whether Python runs a module of the user's as it starts. A distribution's own lies in the standard library."""
    files = [_first_not_ours(name) for name in ("sitecustomize", "usercustomize")]
    return any(file and os.path.dirname(file) != os.path.dirname(os.__file__) for file in files)


def _first_not_ours(module: str) -> str | None:
    """Return the file that runs as this module, once those of ours have given way to it."""
    for entry in sys.path:
        spec = PathFinder.find_spec(module, [entry])
        if spec and spec.origin and not _is_our_sitecustomize(spec.origin):
            return spec.origin
    return None


def _is_our_sitecustomize(path: str) -> bool:
    with ignoring(OSError), open(path, "rb") as file:
        return file.read(len(_OUR_SITECUSTOMIZE)) == _OUR_SITECUSTOMIZE
    return False


def _hides(folder: str, names: set[str]) -> bool:
    """Whether the flow's folder has a module that Python would take for one of these."""
    specs = [PathFinder.find_spec(name, [folder]) for name in names]
    sys.path_importer_cache.pop(folder, None)
    return any(spec and spec.origin for spec in specs)


def _is_unseeded_generator(value: object) -> bool:
    """Whether it is a generator of Python's or NumPy's, other than one that its library gave a fixed seed."""
    kind = type(value)
    if kind is random.Random:
        return True
    numpy = sys.modules.get("numpy.random")
    if not numpy or not issubclass(kind, numpy.BitGenerator):
        return False
    entropy = getattr(value._seed_seq, "entropy", None)  # type: ignore[attr-defined]
    return isinstance(entropy, int) and entropy >= 2**64  # the system gives 128 bits


def _stamps(paths: Sequence[str]) -> dict[str, int]:
    stamps = dict.fromkeys(paths, 0)
    for path in paths:
        with ignoring(OSError):
            stamps[path] = os.stat(path).st_mtime_ns
    return stamps


def _are_unchanged(stamps: dict[str, int]) -> bool:
    return _stamps(list(stamps)) == stamps


@contextlib.contextmanager
def _noting_variables() -> Iterator[set[str]]:
    """Collect the names that the block looks up in `os.environ`."""
    names: set[str] = set()
    plain: Any = type(os.environ)

    class Noting(plain):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            names.add(name)
            return super().__getitem__(name)

    os.environ.__class__ = Noting
    try:
        yield names
    finally:
        os.environ.__class__ = plain


@contextlib.contextmanager
def _noting_imports() -> Iterator[set[str]]:
    """Collect the top-level modules that the block tries to import, whether or not they exist."""
    names: set[str] = set()

    class Noting:
        def find_spec(self, name: str, path: object = None, target: object = None) -> None:
            if path is None:
                names.add(name)

    finder = Noting()
    sys.meta_path.insert(0, finder)
    try:
        yield names
    finally:
        sys.meta_path.remove(finder)


def can_fork() -> bool:
    """Whether forks of this process could act as fresh interpreters. No thread or macOS framework survives a fork."""
    if sys.platform != "linux" or threading.active_count() > 1 or "obstore" in sys.modules:
        return False
    return not _has_lasting_threads()


def unshareable_descriptors() -> set[int]:
    """Return the descriptors of GPUs, files and connections. Forks would take each other's data from one."""
    return {int(name) for name in os.listdir("/proc/self/fd") if _cannot_be_shared(int(name))}


def _cannot_be_shared(descriptor: int) -> bool:
    with ignoring(OSError):
        target = os.readlink(f"/proc/self/fd/{descriptor}")
        if os.path.realpath(__file__).startswith(f"{target}/"):
            return False  # our source in a pod, which importlib.metadata has looked into and will not read again
        mode = os.fstat(descriptor).st_mode
        return target.startswith(_GPU_DEVICES) or stat.S_ISSOCK(mode) or stat.S_ISREG(mode) or stat.S_ISFIFO(mode)
    return False


def _has_lasting_threads() -> bool:
    """Whether this process has native threads that outlast a fork.

    OpenBLAS ends its pool when a fork begins, and starts it anew on use. OpenMP's pool stays, and hangs forks.
    """
    if len(os.listdir("/proc/self/task")) == 1:
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
        if not pid:
            os._exit(0)
    with ignoring(ChildProcessError):
        os.waitpid(pid, 0)
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with ignoring(OSError), open(f"/proc/self/task/{thread}/stat", "rb") as file:
            name, _, fields = file.read().partition(b"(")[2].rpartition(b")")
            if name not in _FORK_SAFE_THREADS and not int(fields.split()[6]) & _PF_EXITING:
                return True
    return False
