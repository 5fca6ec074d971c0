"""Asking a Python for its stacks tells where it is, and never harms it."""

import asyncio
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from gangflow.core.redaction import Redactor
from gangflow.gang import tracebacks
from gangflow.gang.agent import proctree, stacks
from gangflow.gang.hangs import stack_hook
from support.project import eventually

TOP = """
import ctypes, json, os, sys, threading, time
from gangflow.gang.hangs import stack_hook

def compute(depth=5):
    json.dumps({"a": [1]}, indent=1)
    return sorted(range(3), key=lambda index: compute(depth - 1) if depth and not index else 0) and 0

began = threading.Event()

def worker():
    began.set()
    while True:
        compute()

def read_natively():
    print(flush=True)
    return ctypes.CDLL(None).read(0, ctypes.create_string_buffer(1), 1)

stack_hook.install(sys.argv[1])
"""


@pytest.fixture
def python(tmp_path):
    """Start a program that has the hook, and wait for its first line."""
    started = []

    def start(body):
        (tmp_path / "program.py").write_text(TOP + textwrap.dedent(body))
        command = [sys.executable, tmp_path / "program.py", tmp_path]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        started[-1].stdout.readline()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def ask(folder):
    return tracebacks.from_dump(asyncio.run(stacks.dump(str(folder))), Redactor())


def until_asleep(process):
    eventually(lambda: proctree.status(process.pid)[0] == b"S")


def test_a_process_whose_threads_run_python_survives_many_requests(python, tmp_path, monkeypatch):
    """With `faulthandler`'s own handler for all threads, about one request in a hundred is fatal."""
    process = python("threading.Thread(target=worker).start(); read_natively()")
    until_asleep(process)
    monkeypatch.setattr(stacks, "_PAUSE_SECONDS", 0.0001)

    async def ask_often():
        return [await stacks.dump(str(tmp_path)) for _ in range(400)]

    assert any("in read_natively" in dump for dump in asyncio.run(ask_often()))
    assert process.poll() is None


@pytest.mark.parametrize("main", ["time.sleep(600)", "thread.join()", "threading.Event().wait()"])
def test_every_thread_is_shown_with_the_main_one_first(python, tmp_path, main):
    body = f"""
        thread = threading.Thread(target=worker)
        thread.start()
        began.wait()
        print(flush=True); {main}
    """
    python(body)
    first, _, others = ask(tmp_path).partition("\nThread 1:")
    assert main in first and "in worker" in others and "stack_hook" not in first


def test_a_native_call_is_shown_and_not_cut_short(python, tmp_path):
    process = python("print(read_natively())")
    until_asleep(process)
    assert ask(tmp_path).count("in read_natively") == 1
    assert process.communicate(b"x")[0] == b"1\n"


def test_native_code_that_holds_the_gil_is_shown(python, tmp_path):
    until_asleep(python("print(flush=True); ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)"))
    assert "PyDLL(None).read" in ask(tmp_path)


def test_a_stopped_process_gets_no_signal_that_would_read_it_at_any_instruction(python, tmp_path):
    process = python("print(flush=True); worker()")
    process.send_signal(signal.SIGSTOP)
    eventually(lambda: proctree.status(process.pid)[0] == proctree.STOPPED)
    assert ask(tmp_path) == ""
    assert proctree.is_pending(stack_hook.ALL_THREADS, process.pid)
    assert not proctree.is_pending(stack_hook.MAIN_THREAD, process.pid)


@pytest.mark.parametrize(
    "body",
    [
        "os.execv('/bin/sh', ['sh', '-c', 'echo; read line'])",
        "class Late:\n    def __del__(self, write=os.write, read=os.read): write(1, b'\\n'); read(0, 1)\nlate = Late()",
    ],
    ids=["after an exec", "while Python exits"],
)
def test_a_process_that_has_lost_its_handlers_is_not_killed(python, tmp_path, body):
    process = python(body)
    ask(tmp_path)
    process.communicate(os.linesep.encode())
    assert process.returncode == 0


def test_a_stack_leaves_out_the_files_that_a_script_is_given():
    frames = [("/agent/hook/_gangflow_prompts.py", "65", "_receive"), ("/code/train.py", "7", "main")]
    assert tracebacks.from_frames(frames) == '  File "/code/train.py", line 7, in main'
