"""Another machine's view of a project's runs, and pasting a command into a shell."""

import os
import pty
import termios

from support.project import MARK, Project, eventually

_OF_A_MACHINE = ("GANGFLOW_KUBERNETES_", "METAFLOW_KUBERNETES_", "GANGFLOW_DEFAULT_CONTAINER")


def paste(project, line, env=None):
    return project.command("sh", "-c", line, env=env)


class Elsewhere(Project):
    """An empty folder and another HOME, with the project's store and logins and none of its pod settings."""

    def __init__(self, project):
        super().__init__(project.folder.parent / "elsewhere")
        self.env = {name: value for name, value in project.env.items() if not name.startswith(_OF_A_MACHINE)}
        self.env["HOME"] = str(self.home)
        if not any("DATASTORE" in name for name in self.env):
            self.env["GANGFLOW_DATASTORE_SYSROOT_LOCAL"] = str(project.folder)
        assert self.env[MARK] == str(project.folder)
        self._commands = project._commands  # so that the project ends them

    def paste(self, line, env=None):
        return paste(self, line, env)

    def copy(self, name):
        """A path in the first copy of stored code."""
        return min(self.folder.glob("gangflow-runs/[!.]*")) / name

    def type_into(self, words, answers):
        """Run a command on a terminal, answer each of its prompts, and return all that the terminal has shown."""
        pid, terminal = pty.fork()
        if not pid:
            os.chdir(self.folder)
            os.execve(words[0], words, self.env | {"TERM": "dumb"})
        shown = ""
        answered = 0
        while data := _read(terminal):
            shown += data
            if answered < shown.count("Value of ") and shown.endswith(": ") and _is_silent(terminal):
                os.write(terminal, f"{answers[answered]}\n".encode())
                answered += 1
        os.close(terminal)
        assert os.waitpid(pid, 0)[1] == 0, shown
        return shown


def _is_silent(terminal):
    return eventually(lambda: not termios.tcgetattr(terminal)[3] & termios.ECHO)


def _read(terminal):
    try:
        return os.read(terminal, 65536).decode()
    except OSError:
        return ""
