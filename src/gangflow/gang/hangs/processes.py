"""One process of a gang that stands still, and what its stack and its trace say that it does."""

import re
from typing import NamedTuple

from gangflow.gang.hangs.samples import Condition, Operation, Trace

_FRAME = re.compile(r'(?m)^  File "(.*)", line (\d+), in (.*)(?:\n    (.*))?$')
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3[\d.]*t?/|^<")
# Files whose functions do little else than wait for other ranks.
_WAITING_FILE = re.compile(
    r"torch/distributed/(distributed_c10d|rendezvous|_functional_collectives)\.py$|xgboost/(collective|rabit)\.py$"
    r"|jax/(_src/distributed|experimental/multihost_utils)\.py$|/horovod/"
)
# Lines of DDP that wait for a collective, if one is unfinished and nothing computes.
_WAITING_LINE = re.compile(r"run_backward\(|_rebuild_buckets\(|\bdist\._")
_WAITING_FOR_GPU = re.compile(r"\.(item|cpu|tolist)\(\)|synchronize\(")  # any use of a result waits


class Process(NamedTuple):
    """A process that has a process group, or else all processes of a rank."""

    rank: int  # in the gang
    number: int  # its rank in PyTorch, which differs if one rank has started several
    node: str
    condition: Condition = ""
    stack: str = ""
    trace: Trace | None = None
    has_group: bool = False
    is_idle: bool = False  # its rank has not computed for long

    @property
    def pending(self) -> list[Operation]:
        return self.trace["pending"] if self.trace else []

    @property
    def latest(self) -> list[Operation]:
        return self.trace["latest"] if self.trace else []

    @property
    def is_on_gpu(self) -> bool:
        return any(pending["backend"] == "nccl" for pending in self.pending)

    @property
    def is_working(self) -> bool:
        """Whether any of its threads computes. One that waits for a GPU only spins."""
        return self.condition == "busy" and not self.is_on_gpu

    @property
    def is_waiting(self) -> bool:
        """Whether its main thread waits for others."""
        frames = _frames(self.stack)
        if not frames:
            return False
        file, _, _, code = frames[-1]
        if (self.pending and ".wait()" in code) or (self.is_on_gpu and _WAITING_FOR_GPU.search(code)):
            return True
        return not self.is_working and bool(_WAITING_FILE.search(file) or (self.pending and _WAITING_LINE.search(code)))

    @property
    def may_be_waiting(self) -> bool:
        """Whether it waits, or has an unfinished collective and is not seen to compute on, as after an async one."""
        frames = _frames(self.stack)
        is_elsewhere = (
            bool(frames) and not _WAITING_FILE.search(frames[-1][0]) and not _WAITING_LINE.search(frames[-1][3])
        )
        return self.is_waiting or (bool(self.pending) and not (self.is_working and is_elsewhere))

    @property
    def is_in_p2p(self) -> bool:
        """Whether it sends or receives. Gloo does not record those, so its stack must tell."""
        functions = [function for _, _, function, _ in _frames(self.stack)[-1:]]
        return functions in (["send"], ["recv"]) or any(pending["is_p2p"] for pending in self.pending)

    @property
    def place(self) -> str:
        """The latest line of the user's own code, or else of any. It is empty if the stack is not known."""
        frames = _frames(self.stack)
        own = [frame for frame in frames if not _LIBRARY.search(frame[0])] or frames
        if not own:
            return ""
        file, line, function, _ = own[-1]
        where = f"{file.rpartition('/')[2]}:{line}"
        return where if function == "<module>" else f"{where}, in {function}"


def _frames(stack: str) -> list[tuple[str, str, str, str]]:
    """Return the main thread's frames, the latest last, each as a file, a line, a function and the line's code."""
    return _FRAME.findall(stack.partition("\nThread ")[0])
