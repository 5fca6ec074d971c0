"""Lays a card out as one HTML file, with no script and no outside request."""

import json
import time
from collections.abc import Mapping
from datetime import timedelta
from html import escape
from typing import Any

from gangflow.cards import blocks, outcome
from gangflow.cards.layout import lay_out
from gangflow.core.records import CardRecord, Ref, Run, Verdict
from gangflow.core.task_ids import split_task_id
from gangflow.store import tags
from gangflow.store.blobs import Blobs
from gangflow.store.lease import newest_lease, seems_alive
from gangflow.store.runs import RunRecords

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def draw(records: RunRecords, card: CardRecord) -> str:
    """Return the card's page."""

    def drawn(refs: list[Ref]) -> str:
        return "\n".join(blocks.draw(json.loads(b"".join(Blobs(records.store).read(ref)))) for ref in refs)

    _, _, step, task_id = card["pathspec"].split("/")
    task, rank = split_task_id(task_id)
    start = records.start(task, card["attempt"]).read()
    size = len(start["members"]) if start else 1
    verdict = records.verdict(task, card["attempt"]).read()
    blame = outcome.blame(verdict, rank, size) if verdict else None
    state = _ended_state(verdict, rank) if verdict else _open_state(records, card)
    is_default = card["type"] == "default"
    run = records.run()
    title = card["title"]
    if not title and is_default:
        title = f"{records.flow} / {step}"
    if verdict and card["state"] == "running":  # it was last stored before the attempt's end
        card = {**card, "time": max(card["time"], verdict["time"])}
    words = "another rank failed" if state == "bystander" else escape(state)
    body = [
        f'<header><p><span>{escape(card["pathspec"])}</span><span class="state {escape(state)}">{words}</span>',
        f"</p><h1>{escape(title)}</h1>" if title else "</p>",
        _facts(records, run, card, f"{rank} of {size}" if size > 1 else "") if is_default else "",
        "</header>",
        _section("", _cause(verdict, blame) if verdict else ""),
        _section("", drawn(card["components"])),
        _section("Parameters", drawn(card["parameters"]), "dl"),
        _section("Artifacts", drawn(card["artifacts"]), "dl"),
        _section("Flow", _graph(run["graph"]["steps"], step) if is_default else ""),
    ]
    page = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><base target="_blank">\n'
        f"<title>{escape(title or card['pathspec'])}</title><style>{STYLE}</style></head>\n"
        f"<body><main>{''.join(body)}</main></body></html>\n"
    )
    return page.encode(errors="replace").decode()  # a lone surrogate could not be written to a file


def _ended_state(verdict: Verdict, rank: int) -> str:
    cause = verdict["cause"]
    if not cause:
        return "succeeded"
    if outcome.was_stopped(cause):
        return "stopped"
    has_raised = any(each.get("rank") == rank and each["kind"] == "exception" for each in verdict["bystanders"])
    return "failed" if has_raised or cause.get("rank", rank) == rank else "bystander"


def _open_state(records: RunRecords, card: CardRecord) -> str:
    """Return the state of an attempt with no verdict. Only the cluster knows whether a detached run is lost."""
    if records.end():
        return "stopped"
    if not records.owner.read() and not seems_alive(newest_lease(records)[1]):
        return "lost"
    return card["state"]


def _cause(verdict: Verdict, blame: outcome.Blame | None) -> str:
    cause = verdict["cause"]
    if not cause:
        return ""
    if outcome.was_stopped(cause):
        return f"<div>The task was stopped: {escape(cause['message'])}</div>"
    whose = f"<div>{escape(blame.text)}</div>" if blame else ""
    return whose + blocks.notice(cause.get("traceback") or cause["message"])


def _section(heading: str, content: str, tag: str = "article") -> str:
    heading = heading and f"<h2>{heading}</h2>"
    return f"\n<section>{heading}<{tag}>{content}</{tag}></section>" if content else ""


def _facts(records: RunRecords, run: Run, card: CardRecord, rank: str) -> str:
    seconds = card["time"] - card["began"]
    facts = {
        "User": run["user"],
        "Started": time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(card["began"])),
        "Duration": f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds))),
        "Attempt": str(card["attempt"] + 1),
        "Rank": rank,
        "Tags": ", ".join(tags.read(records, run)),
    }
    listed = "".join(f"<li><small>{name}</small>{escape(text)}</li>" for name, text in facts.items() if text)
    return f"<ul>{listed}</ul>"


def _graph(steps: Mapping[str, Any], here: str) -> str:
    layout = lay_out(steps, lambda name: 28 + 8 * len(name), 30)
    edges = [f'<path d="{edge}"/>' for edge in layout.edges]
    nodes = [
        f'<g class="{"here" if name == here else ""}"><title>{escape(steps[name]["doc"] or name)}</title>'
        f'<rect x="{x}" y="{y}" width="{width}" height="30" rx="7"/>'
        f'<text x="{x + width // 2}" y="{y + 19}">{escape(name)}</text></g>'
        for name, (x, y, width) in layout.boxes.items()
    ]
    size = f'width="{layout.width}" height="{layout.height}"'
    return f'<div class="graph"><svg {size}>{"".join(edges + nodes)}</svg></div>'


# The style sheet stands here, since only Python files reach pods.
STYLE = """
:root { color-scheme: light dark; --page: #f5f6f8; --paper: #fff; --tint: #f5f6f8; --line: #dfe3e8; --ink: #1c2430;
  --faint: #626d7c; --accent: #2b62d9; --good: #17753c; --bad: #bb2530;
  --mono: 13px/1.5 ui-monospace, SFMono-Regular, Menlo, Consolas, monospace }
@media (prefers-color-scheme: dark) { :root { --page: #101419; --paper: #191e26; --tint: #222934; --line: #323b48;
  --ink: #e3e8ef; --faint: #98a3b3; --accent: #79a5ff; --good: #63cf8b; --bad: #ff8d92 } }
* { box-sizing: border-box }
body { margin: 0; background: var(--page); color: var(--ink); font: 15px/1.55 system-ui, sans-serif }
main { max-width: 1040px; margin: auto; padding: 28px 20px }
h1, h2, h3, h4 { line-height: 1.25; margin: 1.1em 0 .45em }
h1 { font-size: 26px } h2 { font-size: 20px } h3 { font-size: 16px }
a { color: var(--accent) }
small, figcaption { color: var(--faint); font-size: 13px }
code, pre { font: var(--mono); background: var(--tint); border-radius: 6px }
code { padding: 2px 5px } pre code { padding: 0 }
pre { margin: 0; padding: 10px 12px; white-space: pre-wrap; overflow-wrap: anywhere; max-height: 420px; overflow: auto }
blockquote { margin: 1em 0; padding-left: 14px; border-left: 3px solid var(--line); color: var(--faint) }
hr { border: 0; border-top: 1px solid var(--line) }
header p { display: flex; gap: 12px; justify-content: space-between; align-items: center; margin: 0;
  font: var(--mono); color: var(--faint); overflow-wrap: anywhere }
header h1 { margin: 6px 0 0; font-size: 28px; overflow-wrap: anywhere }
header ul { display: flex; flex-wrap: wrap; gap: 8px 36px; margin: 14px 0 0; padding: 0; list-style: none }
header small, dt small { display: block }
.state { flex: none; padding: 1px 10px; border: 1px solid; border-radius: 20px; color: var(--accent) }
.succeeded { color: var(--good) } .failed, .bystander { color: var(--bad) }
.stopped, .lost { color: var(--faint) }
section { margin-top: 18px; padding: 22px 24px; background: var(--paper); border: 1px solid var(--line);
  border-radius: 10px }
section > h2 { margin: 0 0 12px; font-size: 12px; letter-spacing: .07em; text-transform: uppercase;
  color: var(--faint) }
section article > * + * { margin-top: 20px }
.markdown { overflow-x: auto; overflow-wrap: break-word }
.markdown > :first-child { margin-top: 0 } .markdown > :last-child { margin-bottom: 0 }
.markdown pre, .markdown table { margin: 1em 0 }
.error { color: var(--bad); border-left: 3px solid var(--bad) }
figure { margin: 0; text-align: center } img { max-width: 100%; border-radius: 4px; vertical-align: top }
figcaption { margin-top: 6px }
.table { overflow: auto } .long { max-height: 440px; border: 1px solid var(--line); border-radius: 6px }
.long table { width: 100% }
table { border-collapse: separate; border-spacing: 0; min-width: min(100%, 420px); font-size: 14px }
th, td { padding: 6px 14px; text-align: left; border-bottom: 1px solid var(--line) }
th { position: sticky; top: 0; background: var(--tint); font-weight: 600 }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
td .progress { min-width: 180px } td figure { min-width: 120px; text-align: left }
.artifact small + pre { margin-top: 4px }
.progress { display: flex; flex-wrap: wrap; gap: 4px 12px; align-items: baseline }
.progress > :empty:not(progress) { display: none }
.progress span { margin-left: auto; font-variant-numeric: tabular-nums }
progress { width: 100%; height: 8px; appearance: none; border: 0; border-radius: 4px; overflow: hidden;
  background: var(--line) }
::-webkit-progress-bar { background: var(--line) } ::-webkit-progress-value { background: var(--accent) }
::-moz-progress-bar { background: var(--accent) }
dl { display: grid; grid-template-columns: minmax(90px, 22%) minmax(0, 1fr); margin: 0 }
dt, dd { margin: 0; padding: 9px 0; border-top: 1px solid var(--line); overflow-wrap: break-word }
dt { padding-right: 16px } dd { color: var(--faint) } dd > * { color: var(--ink) }
dd .artifact pre { padding: 2px 0; background: none } dd figure { text-align: left }
.graph { overflow-x: auto } .graph svg { display: block; margin: auto }
.graph path { fill: none; stroke: var(--faint) } .graph rect { fill: var(--tint); stroke: var(--line) }
.graph text { font: var(--mono); fill: var(--ink); text-anchor: middle }
.here rect { fill: var(--accent); stroke: none } .here text { fill: var(--paper) }
@media (max-width: 600px) { main { padding: 16px 10px } section { padding: 16px 14px } }
"""
