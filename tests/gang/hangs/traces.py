"""Stacks and traces, as a rank's probe would give them."""


def stack(*frames):
    return "\n".join(f'  File "{file}", line {line}, in {name}\n    {code}' for file, line, name, code in frames)


_MAIN = ("/work/train.py", 20, "<module>", "main()")
_TORCH = "/usr/lib/python3.11/site-packages/torch"
C10D = stack(_MAIN, (f"{_TORCH}/distributed/distributed_c10d.py", 1, "all_reduce", "work.wait()"))
BACKWARD = stack(_MAIN, (f"{_TORCH}/autograd/graph.py", 1, "run", "return Variable._execution_engine.run_backward("))
READING = stack(_MAIN, ("/work/data.py", 88, "read_shard", "get()"), ("/usr/lib/python3.11/socket.py", 1, "read", "x"))


def pending(**fields):
    usual = {"group": "0/0", "backend": "gloo", "number": 4812, "name": "all_reduce", "shapes": [[4]]}
    return usual | {"is_p2p": False, "is_unusual": False, "seconds": 60.2} | fields


def trace(*waits, groups, finished=(), entered=None, seconds=60, is_threaded=False):
    by_backend = {"gloo": dict(entered or {})}
    for each in (*finished, *waits):
        by_backend.setdefault(each["backend"], {})[each["group"]] = each["number"]
    operations = {"entered": by_backend, "pending": [*waits], "latest": [*finished, *waits]}
    return {"groups": groups, **operations, "seconds": seconds, "is_threaded": is_threaded}
