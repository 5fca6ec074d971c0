"""A real Jupyter kernel in a project's folder."""

import json
import re
import sys
from typing import NamedTuple

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager


class Cell(NamedTuple):
    """What a cell has shown, and the name, the message and the traceback of what it has raised."""

    text: str
    error: str | None
    message: str
    traceback: str


class Kernel:
    def __init__(self, project):
        spec = project.home / "kernels/test/kernel.json"
        spec.parent.mkdir(parents=True)
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        spec.write_text(json.dumps({"argv": command, "display_name": "test", "language": "python"}))
        self._manager = KernelManager(
            kernel_name="test",
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(spec.parents[1])]),
            connection_file=str(project.home / "connection.json"),
            transport="ipc",
            ip=f"@gangflow-test-{project.home.stat().st_ino}",  # a path there may be too long for a socket
        )
        self._manager.start_kernel(cwd=str(project.folder), env=project.env)
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(120)

    def run(self, source, error=None, on=None):
        """Run a cell, and assert what it raises. `on` has, by pattern, what to do once the cell has shown that."""
        shown = []
        waiting = dict(on or {})

        def hear(message):
            if message["msg_type"] == "stream":
                shown.append(message["content"]["text"])
            for pattern in [each for each in waiting if re.search(each, "".join(shown))]:
                waiting.pop(pattern)()

        reply = self._client.execute_interactive(source, output_hook=hear, stop_on_error=False, timeout=240)["content"]
        traceback = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(reply.get("traceback", ())))
        cell = Cell("".join(shown), reply.get("ename"), reply.get("evalue", ""), traceback)
        assert cell.error == error, f"{cell.text}\n{traceback}"
        return cell

    def value(self, expression):
        return json.loads(self.run(f"print(__import__('json').dumps({expression}))").text)

    def interrupt(self):
        self._manager.interrupt_kernel()

    def close(self):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)
