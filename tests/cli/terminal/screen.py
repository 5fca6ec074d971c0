"""A command on a real pseudo-terminal, and what a person would see there."""

import contextlib
import fcntl
import os
import re
import signal
import struct
import subprocess
import termios
import threading

import pyte
import pytest

from support.project import eventually


class Screen:
    def __init__(self, project, arguments, env=None, has_keyboard=False):
        """With a keyboard it is the command's standard input and controlling terminal too, as under a shell."""
        ours, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        self._keyboard = os.dup(ours)
        self._settings = termios.tcgetattr(theirs)
        usual = {"TERM": "xterm-256color", "NO_COLOR": "", "PYTHONIOENCODING": "utf-8"}
        self.process = subprocess.Popen(
            arguments,
            cwd=project.folder,
            env=project.env | usual | (env or {}),
            stdin=theirs if has_keyboard else subprocess.DEVNULL,
            stdout=theirs,
            stderr=theirs,
            start_new_session=True,
            preexec_fn=(lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)) if has_keyboard else None,
        )
        os.close(theirs)
        self.raw, self._lock, self._screen = b"", threading.Lock(), pyte.HistoryScreen(80, 24, history=10_000)
        self._reader = threading.Thread(target=self._read, args=[ours], daemon=True)
        self._reader.start()

    def _read(self, descriptor):
        stream = pyte.ByteStream(self._screen)
        with contextlib.suppress(OSError), open(descriptor, "rb", 0) as terminal:
            while data := terminal.read(1 << 16):
                with self._lock:
                    self.raw += data
                    stream.feed(data)

    @property
    def text(self):
        """With what has scrolled away."""
        with self._lock:
            past = ["".join(line[column].data for column in range(80)) for line in self._screen.history.top]
            return "\n".join(line.rstrip() for line in (*past, *self._screen.display)).rstrip()

    def wait_for(self, *patterns):
        """The text, once it shows all of them at the same time."""

        def shown():
            has_ended, text = not self._reader.is_alive(), self.text
            is_shown = all(re.search(pattern, text, re.MULTILINE) for pattern in patterns)
            assert is_shown or not has_ended, f"ended without {patterns}:\n{text}"
            return is_shown and text

        return eventually(shown, 120, lambda: f"{patterns} in:\n{self.text[-5000:]}")

    def wait(self, code=0):
        assert self.process.wait(240) == code, self.text
        self._reader.join(30)
        assert "gangflow/cli/" not in self.text
        return self.text

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def resize(self, rows, columns):
        fcntl.ioctl(self._keyboard, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    @property
    def is_restored(self):
        return termios.tcgetattr(self._keyboard) == self._settings

    def close(self):
        if self.process.poll() is None:
            self.signal(signal.SIGKILL)
            self.process.wait()
        os.close(self._keyboard)

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


@pytest.fixture
def terminal(project):
    screens = []

    def start(*arguments, env=None, has_keyboard=False):
        screens.append(Screen(project, arguments, env, has_keyboard))
        return screens[-1]

    yield start
    for screen in screens:
        screen.close()
