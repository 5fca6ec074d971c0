"""Notes, while an attempt runs, whether it makes the late import and in what state. `late.py` reads the notes.

A script's Python gets a copy of this file beside its `sitecustomize`, so it imports nothing of ours. It also has the
names that an agent and its standby share, so that a task with no standby need not import the rest.
"""

import os
import sys

# `DistributedDataParallel` and the optimizers import it on first use, which takes as long as `import torch`.
MODULE = "torch._dynamo"
FOLDER = "standby"  # in the agent's, with these files:
NOTES = "notes"  # empty until the import is made
BARRED = "barred"  # no later standby of this task makes the import
STALE = "stale"  # an attempt has ended as its state was another
LOADED = "loaded"  # the standby has nothing more to load just now
PACED = "paced"  # no attempt waits for what is being loaded
VARIABLE = "GANGFLOW_STANDBY"  # has a script's Python take notes; `task/sitecustomize.py` takes it away again
SIGN = b"!"  # wakes a standby, and is its answer


def settings() -> list[object]:
    """Return what an import of PyTorch's can depend on, besides variables and `sys.path`."""
    torch = sys.modules["torch"]
    return [
        os.getcwd(),
        str(torch.get_default_dtype()),
        torch._C._len_torch_function_stack(),  # which holds the default device
        torch._C._len_torch_dispatch_stack(),
        torch.is_inference_mode_enabled(),
        getattr(torch.manual_seed, "__module__", None),
        hasattr(torch.manual_seed, "__wrapped__"),
    ]


def changed_since(variables: dict[str, str]) -> list[str]:
    """Return the names of the variables that differ from these."""
    return [name for name in {*variables, *os.environ} if variables.get(name) != os.environ.get(name)]


def write(path: str, text: str) -> None:
    """Write the notes, which are a Python literal in ASCII. A standby may be reading them."""
    with open(f"{path}.new", "wb") as file:
        file.write(text.encode())
    os.replace(f"{path}.new", path)


def note_loaded(folder: str) -> None:
    """Tell the agent that an attempt would not have to wait for its standby."""
    try:
        os.close(os.open(os.path.join(folder, LOADED), os.O_WRONLY | os.O_CREAT, 0o600))
    except OSError:
        return


class _Watcher:
    """A finder that finds nothing, and writes the notes when the module is sought. They hold no variable's value."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._pid = os.getpid()
        self._variables = dict(os.environ)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name != MODULE or os.getpid() != self._pid:
            return
        try:
            temporary = getattr(sys.modules.get("tempfile"), "tempdir", None)
            notes = (changed_since(self._variables), list(map(str, sys.path)), settings(), temporary and str(temporary))
            write(self._path, ascii(notes))
        except Exception:
            return  # the next attempt then makes the import itself


def watch(folder: str) -> None:
    """Begin to take notes in the folder. Their file tells the agent that a standby can serve this program."""
    path = os.path.join(folder, NOTES)
    try:
        os.makedirs(folder, exist_ok=True)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    except OSError:
        return
    sys.meta_path.insert(0, _Watcher(path))
