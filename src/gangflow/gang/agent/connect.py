"""A script that reaches an agent's control socket. It runs beside it with `python -I -S`, and imports nothing of ours.

`connect.py SOCKET` joins the socket to standard input and output. `connect.py SOCKET CMD...` runs a command with the
running task's variables and working folder. If its standard input is a new terminal, `--terminal=ROWS,COLUMNS,TERM`
comes before the command.
"""

import _signal  # type: ignore[import-not-found]
import _socket  # `socket` and `threading` would double the time of its start
import _thread
import os
import sys
import time

TERMINAL_OPTION = "--terminal="


def connect(path: str) -> _socket.socket:
    """Connect to the socket, waiting for an agent that is still starting."""
    deadline = time.monotonic() + 10
    while True:
        sock = _socket.socket(_socket.AF_UNIX)
        try:
            sock.connect(path)
            return sock
        except OSError:
            sock.close()
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def copy(source: int, target: int) -> None:
    """Copy between two descriptors, and end the process, with its other thread, when either closes."""
    buffer = memoryview(bytearray(1 << 20))  # one for each read would be mapped and unmapped each time
    try:
        while True:
            size = os.readv(source, [buffer])
            if size == 0:
                break
            written = 0
            while written < size:
                written += os.write(target, buffer[written:size])
    finally:
        os._exit(0)


def take_terminal(rows: int, columns: int) -> None:
    """Make standard input the controlling terminal of this session, with a size before the command can ask for it."""
    import fcntl
    import struct
    import termios

    fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    try:
        os.tcgetpgrp(0)
    except OSError:  # a container's runtime has done this already
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def run_beside(sock: _socket.socket, command: list[str]) -> None:
    """Replace this process with the command, in the running task's environment."""
    import json  # which a launcher's channel must not wait for

    hello = b'{"op": "get_task_environment"}'
    sock.sendall(len(hello).to_bytes(4, "big") + bytes(4) + hello)  # as `gangflow.core.wire` frames it
    frame = b"".join(iter(lambda: sock.recv(1 << 16), b""))
    reply = frame[8:]
    if not reply:
        sys.exit("That rank is not running a task just now.")
    task = json.loads(reply)
    os.chdir(task["cwd"])
    if command[0].startswith(TERMINAL_OPTION):
        rows, columns, kind = command.pop(0).removeprefix(TERMINAL_OPTION).split(",", 2)
        take_terminal(int(rows), int(columns))
        for name in ("LINES", "COLUMNS"):  # which would overrule the window's size
            task["environment"].pop(name, None)
        task["environment"]["TERM"] = kind or "dumb"
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores them, and so would the command
        _signal.signal(number, _signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, task["environment"])
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


if __name__ == "__main__":
    agent = connect(sys.argv[1])
    if sys.argv[2:]:
        run_beside(agent, sys.argv[2:])
    _thread.start_new_thread(copy, (0, agent.fileno()))
    copy(agent.fileno(), 1)
