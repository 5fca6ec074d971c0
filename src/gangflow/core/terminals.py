"""The two ends of a remote terminal: the user's own, in raw mode, and a pseudo-terminal that a program runs on."""

import asyncio
import fcntl
import os
import re
import signal
import struct
import termios
import tty
from collections.abc import Callable

from gangflow.core.debug import ignoring

Size = tuple[int, int]  # rows and columns
_READ_BYTES = 1 << 16
# The modes that a full-screen program leaves on if it is cut off: cursor keys, the mouse, the second screen and paste.
_MODES = (b"1", b"1000", b"1002", b"1003", b"1006", b"1049", b"2004")
_MODE = re.compile(rb"\x1b\[\?([\d;]+)([hl])")
_CURSOR = b"25"  # which is on unless a program has turned it off


class UserTerminal:
    """The terminal on standard input. Inside a `with` block it passes every key on, and echoes none."""

    def __init__(self, output: int, keeps_newlines: bool = False) -> None:
        """`output` is a descriptor. With `keeps_newlines`, what others write meanwhile still begins at the margin."""
        self._output = output
        self._keeps_newlines = keeps_newlines
        self._saved: list[int | list[int | bytes]] | None = None
        self._modes: dict[bytes, bytes] = {}  # how the program has last set each
        self._size = self.size()
        self.is_at_margin = True

    def __enter__(self) -> "UserTerminal":
        saved = termios.tcgetattr(0)
        self._saved = saved
        tty.setraw(0, termios.TCSADRAIN)
        if self._keeps_newlines:
            raw = termios.tcgetattr(0)
            raw[tty.OFLAG] = saved[tty.OFLAG]
            termios.tcsetattr(0, termios.TCSADRAIN, raw)
        return self

    def __exit__(self, *exception: object) -> None:
        saved = self._saved
        self._saved = None
        if not saved:
            return
        usual = {**dict.fromkeys(_MODES, b"l"), _CURSOR: b"h"}
        left = [mode for mode in usual if self._modes.get(mode, usual[mode]) != usual[mode]]
        self.write(b"".join(b"\x1b[?" + mode + usual[mode] for mode in left))
        with ignoring(termios.error):  # it has been closed
            termios.tcsetattr(0, termios.TCSADRAIN, saved)

    @staticmethod
    def size() -> Size:
        with ignoring(OSError):
            columns, rows = os.get_terminal_size(0)
            return rows or 24, columns or 80
        return 24, 80

    async def resized(self) -> Size:
        """Wait until the window's size changes, and return the new one. Call it in the main thread."""
        loop = asyncio.get_running_loop()
        signalled = asyncio.Event()
        loop.add_signal_handler(signal.SIGWINCH, signalled.set)
        try:
            if self.size() == self._size:  # or it has changed since the last call
                await signalled.wait()
        finally:
            loop.remove_signal_handler(signal.SIGWINCH)
        self._size = self.size()
        return self._size

    async def read(self) -> bytes:
        """Return the next keys, or nothing once the terminal has closed."""
        loop = asyncio.get_running_loop()
        await _until_ready(0, loop.add_reader, loop.remove_reader)
        with ignoring(OSError):
            return os.read(0, _READ_BYTES)
        return b""

    def write(self, data: bytes) -> None:
        for modes, state in _MODE.findall(data):
            self._modes.update(dict.fromkeys(modes.split(b";"), state))
        if data:
            self.is_at_margin = data.endswith(b"\n")
        with ignoring(OSError):  # a closed terminal ends `read` too
            while data:
                data = data[os.write(self._output, data) :]


class PseudoTerminal:
    """A new pseudo-terminal. It stays up, with or without a program on its `device`, until it is closed."""

    def __init__(self) -> None:
        self._master, self.device = os.openpty()
        os.set_blocking(self._master, False)
        self.path = os.ttyname(self.device)

    def resize(self, size: Size) -> None:
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))

    def is_interrupt(self, keys: bytes) -> bool:
        """Whether these keys would raise SIGINT, were it the program's controlling terminal."""
        settings = termios.tcgetattr(self.device)
        return bool(settings[tty.LFLAG] & termios.ISIG) and settings[tty.CC][termios.VINTR] in keys

    def read_now(self) -> bytes:
        """Return what the program has written, as much as is there."""
        data = b""
        with ignoring(OSError):
            while len(data) < _READ_BYTES:
                more = os.read(self._master, _READ_BYTES)
                if not more:
                    break
                data += more
        return data

    async def read(self) -> bytes:
        loop = asyncio.get_running_loop()
        await _until_ready(self._master, loop.add_reader, loop.remove_reader)
        return self.read_now()

    async def write(self, keys: bytes) -> None:
        loop = asyncio.get_running_loop()
        while keys:
            try:
                keys = keys[os.write(self._master, keys) :]
            except BlockingIOError:
                await _until_ready(self._master, loop.add_writer, loop.remove_writer)

    def close(self) -> None:
        """Hang up. Nothing may be waiting in `read` or `write`."""
        os.close(self._master)
        os.close(self.device)


async def _until_ready(descriptor: int, add: Callable[..., object], remove: Callable[[int], object]) -> None:
    ready = asyncio.Event()
    add(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        remove(descriptor)
