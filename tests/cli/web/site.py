"""The pages as text, and runs written straight into a store."""

import contextlib
import html
import http.client
import re

from client.stored_runs import add_run

from gangflow.store import logs
from gangflow.store.blobs import Blobs
from gangflow.store.logs.writer import LogWriter
from gangflow.store.runs import new_verdict


class Page:
    def __init__(self, reply):
        self.headers, self.html = reply.headers, reply.read().decode()
        self.text = _text(self.html)

    def link(self, text):
        found = re.search(rf'<a (?:class="[^"]*" )?href="([^"#]*)[^>]*>{text}</a>', self.html)
        return found and html.unescape(found[1])

    @property
    def lanes(self):
        """Each lane's words, without durations and inputs."""
        found = re.findall(r'<div class="lane.*?</div>', self.html, re.DOTALL)
        return [
            re.sub(r" [\d.]+s\b", "", _text(re.sub(r"(?s)<svg.*</svg>|<code.*?</code>", "", lane))) for lane in found
        ]

    @property
    def states(self):
        """Of the graph's steps."""
        return dict(re.findall(r'aria-label="(\w+): (\w+)"', self.html))

    @property
    def lines(self):
        found = re.findall("</time><span>(.*)</span>", self.html)
        return [html.unescape(re.sub("</?mark>", "", line)) for line in found]

    @property
    def runs(self):
        return [run.replace("</b>", "") for run in re.findall(r"<b>(.*?)</a>", self.html)]


class Site:
    def __init__(self, url, command=None):
        self.url, self.command = url, command

    def get(self, path, status=200, method="GET", **headers):
        with contextlib.closing(http.client.HTTPConnection(self.url.removeprefix("http://"))) as connection:
            connection.request(method, path, headers=headers)
            page = Page(reply := connection.getresponse())
        assert reply.status == status, page.text
        return page


def _text(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def add_attempt(records, task, began, seconds, attempt=0, size=1, cause=None, result=None, by_rank=None, bystanders=()):
    """With `seconds` None it is still running."""
    records.begin(task, {"attempt": attempt, "time": began, "members": [{"host": "h"}] * size})
    if seconds is not None:
        assignment = {"size": size, "nproc": 1, "lineage": "", "run": records.id, "program": {}, "work": {}}
        verdict = new_verdict(assignment, attempt, {0: result or {"artifacts": {}}}, cause) | {"time": began + seconds}
        verdict["bystanders"] = list(bystanders)
        if by_rank:
            verdict["usage"] = {"startup": 0, "ranks": [{"seconds": each, "memory": 1} for each in by_rank]}
        records.conclude(task, verdict)


def add_foreach(store, width, state="succeeded"):
    """Task 7 is restarted, and the last is a straggler."""
    steps = {
        "start": {"transition": "foreach", "next": ["work"], "is_join": False, "doc": ""},
        "work": {"transition": "end", "next": [], "is_join": False, "doc": ""},
    }
    records = add_run(store, 1000, state=None, graph={"steps": steps})
    add_attempt(
        records,
        "start",
        1000,
        1,
        result={"artifacts": {}, "splits": [Blobs(store).dump(n, "items") for n in range(width)]},
    )
    add_attempt(records, "work-7", 1001, 1, cause={"kind": "exit_code", "message": "it exited with code 1"})
    for n in range(width):
        add_attempt(records, f"work-{n}", 1002 + n // 10 * 2, 20 if n == width - 1 else 2, attempt=int(n == 7))
    if state:
        records.end_record.claim({"state": state, "time": 9000, "report": None})
    return records


def add_output(records, task_id, pieces, attempt=0):
    writer = LogWriter(records, task_id, attempt)
    for texts in pieces:
        writer.append(logs.encode((1000, "stdout", text) for text in texts))
    return writer


def add_with_parameters(store, time, **values):
    constants = {name: Blobs(store).dump(value, name) for name, value in values.items()}
    return add_run(store, time, state="failed", parameter_names=list(values), constants=constants)
