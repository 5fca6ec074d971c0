"""`NBRunner`: a flow that is defined in a notebook's cell."""

import ast
import inspect
import itertools
import linecache
import os
import subprocess
import symtable
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gangflow.client.runner import ExecutingRun, Runner
from gangflow.client.runs import Run
from gangflow.core.debug import ignoring
from gangflow.exception import GangflowError

# It removes a file once nothing holds its standard input open, even if the notebook's kernel has died by then.
_REMOVER = ("/bin/sh", "-c", 'read -r line; rm -f -- "$0"')


class NBRunner:
    """Runs the flow in a cell, as `Runner` runs a file's. The cell must hold the flow's imports too."""

    def __init__(
        self,
        flow: type,
        show_output: bool = True,
        profile: str | None = None,
        env: Mapping[str, str] | None = None,
        base_dir: "str | os.PathLike[str] | None" = None,
        file_read_timeout: int = 3600,
        **top_level_options: Any,
    ) -> None:
        if not isinstance(flow, type) or "FlowSpec" not in (base.__name__ for base in flow.__mro__[1:]):
            raise GangflowError("NBRunner takes the class of a flow, as in NBRunner(MyFlow). For a file, use Runner.")
        self.flow = flow
        self.base_dir = os.path.abspath(base_dir or ".")
        if not os.path.isdir(self.base_dir):
            raise GangflowError(f"base_dir={self.base_dir!r} is no folder. Create it, or name another.")
        self.cell, self._source = _program_of(flow)
        self._options = {"show_output": show_output, "profile": profile, "env": env, **top_level_options}
        missing = _from_other_cells(self._source)
        if missing:
            print(
                f"The cell of {flow.__name__} uses {', '.join(missing)} from other cells, which its run will not have. "
                "Import or define each in that cell, above the class.",
                file=sys.stderr,
            )

    def nbrun(self, **keywords: Any) -> Run:
        """Run to the end, and return the run, even if it has failed."""
        return self.run(**keywords).run

    def nbresume(self, **keywords: Any) -> Run:
        return self.resume(**keywords).run

    def run(self, **keywords: Any) -> ExecutingRun:
        with self._runner(waits=True) as runner:
            return runner.run(**keywords)

    def resume(self, **keywords: Any) -> ExecutingRun:
        with self._runner(waits=True) as runner:
            return runner.resume(**keywords)

    async def async_run(self, **keywords: Any) -> ExecutingRun:
        with self._runner(waits=False) as runner:
            return await runner.async_run(**keywords)

    async def async_resume(self, **keywords: Any) -> ExecutingRun:
        with self._runner(waits=False) as runner:
            return await runner.async_resume(**keywords)

    def cleanup(self) -> None:
        """Do nothing. Metaflow needs this call, but here the flow's file is deleted when its run ends."""

    @contextmanager
    def _runner(self, waits: bool) -> Iterator[Runner]:
        """Yield a Runner for the cell as a file. That lies in `base_dir`, to import what the notebook can."""
        path = self._write()
        remover = subprocess.Popen([*_REMOVER, path], stdin=subprocess.PIPE, start_new_session=True)
        assert remover.stdin
        with remover.stdin:
            try:
                runner = Runner(path, cwd=self.base_dir, **self._options)
                runner._inherited = [remover.stdin.fileno()]
                yield runner
            finally:
                if waits:  # the next line of the notebook must find it gone
                    remover.kill()
                    remover.wait()
                    path.unlink(missing_ok=True)

    def _write(self) -> Path:
        """Write a new file. Its name is the same for each run, unless another has that, so that runs compare."""
        for number in itertools.count(1):
            path = Path(self.base_dir, f"{self.flow.__name__}_cell{number if number > 1 else ''}.py")
            try:
                with ignoring(FileExistsError), path.open("x", encoding="utf-8") as file:
                    file.write(self._source)
                    break
            except OSError as error:
                raise GangflowError(f"The cell cannot be written to a file: {error}. Give another base_dir.") from None
        return path


def _program_of(flow: type) -> tuple[str, str]:
    """Return the flow's cell, and that as a program: its lines up to the end of the class, without IPython's magics."""
    for cell in _cells(flow):
        with ignoring(SyntaxError):
            body = ast.parse(cell).body
            found = [node for node in body if isinstance(node, ast.ClassDef) and node.name == flow.__name__]
            if not found:
                continue
            lines = cell.split("\n")[: found[-1].end_lineno]
            for node in body:
                if isinstance(node, ast.Expr) and ast.unparse(node).startswith("get_ipython()."):
                    lines[node.lineno - 1 : node.end_lineno] = [""] * len(lines[node.lineno - 1 : node.end_lineno])
            return cell, "\n".join([*lines, "", "", 'if __name__ == "__main__":', f"    {flow.__name__}()", ""])
    raise GangflowError(
        f"No cell defines {flow.__name__} at its top level. NBRunner needs Jupyter or IPython; for a file, use Runner."
    )


def _cells(flow: type) -> Iterator[str]:
    """Yield the texts that may define the class: those of its methods, and then the cell that is running."""
    for member in vars(flow).values():
        if inspect.isfunction(member):
            with ignoring(AttributeError):
                yield "".join(linecache.getlines(inspect.unwrap(member).__code__.co_filename))
    with ignoring(AttributeError, KeyError):
        yield sys.modules["IPython"].get_ipython().history_manager.input_hist_parsed[-1]


def _from_other_cells(source: str) -> list[str]:
    """Return the notebook's names that the program uses and does not define."""
    if any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(ast.parse(source))):
        return []
    used: set[str] = set()
    bound = {"__name__"}
    with ignoring(SyntaxError):  # which the run then reports
        tables = [symtable.symtable(source, "<cell>", "exec")]
        for table in tables:
            tables += table.get_children()
            for symbol in table.get_symbols():
                if symbol.is_global():
                    (bound if symbol.is_assigned() or symbol.is_imported() else used).add(symbol.get_name())
    return sorted((used - bound) & vars(sys.modules["__main__"]).keys())
