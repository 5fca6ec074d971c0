"""Describes a run as names and texts, and compares runs. `show`, `diff`, the client and the browser share it.

It reads runs of every format, and unpickles nothing. What a run has not recorded is left out.
"""

import json
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from typing import Any

from gangflow.core.records import Commit, LaunchRecord, Ref, Run
from gangflow.core.task_ids import label_of
from gangflow.core.values import size_text
from gangflow.store import code_versions, tags
from gangflow.store.runs import RunRecords

_SHORT = 12  # characters of a hash
_OF_EVERY_RUN = ("run", "started", "ended")  # no two runs agree in these
_FLAGS = {"from_run": "--from", "max_splits": "--max-num-splits", "secrets": "--secret", "roles": "--role"}
_SPECS = ("specs", "decospecs")
_MODES = {"detached": "with --detach", "deployed": "by its deployment", "argo": "by Argo"}


def describe(records: RunRecords, run: Run) -> dict[str, str]:
    """Return all that is recorded of how the run was started, in the order for showing. It makes a few requests."""
    launch = run.get("launch")
    end = records.end()
    rows = {
        "run": str(records),
        "kind": run["kind"],
        "user": run["user"],
        "started": _time(run["time"]),
        "ended": _time(end["time"]) if end else "",
        "tags": ", ".join(sorted(tags.read(records, run))),
        "resumes": f"{run['flow']}/{run['origin']}" if run["origin"] else "",
        "from step": run["rerun"] or "",
        "command": command_of(run),
        "sweep": run.get("sweep", ""),
    }
    rows |= {f"swept {name}": value for name, value in run.get("combination", {}).items()}
    rows |= {f"parameter {name}": text for name, text in parameters_of(run).items()}
    rows |= _launched(launch) if launch else _of_older_run(records, run)
    rows |= _code(records, run)
    digests: dict[str, list[str]] = {}
    for image in records.images.read_all().values():
        digests.setdefault(image["image"], []).append(image["digest"])
    rows |= {f"image {name}": ", ".join(sorted(digests[name])) for name in sorted(digests)}
    swept = records.combinations.read() if run["kind"] == "sweep" else None
    rows |= {f"run of {label_of(each['values'])}": each["run"] for each in (swept["combinations"] if swept else ())}
    return {name: text for name, text in rows.items() if text}


def compare(runs: Sequence[tuple[RunRecords, Run]]) -> dict[str, list[str | None]]:
    """Return the rows of `describe` in which runs differ, with one for each differing argument of their commands."""
    described = []
    for records, run in runs:
        rows = {}
        for name, text in describe(records, run).items():
            if name not in _OF_EVERY_RUN:
                rows[name] = text
            if name == "command":
                rows |= {f"argument {name}": text for name, text in arguments_of(run).items()}
        described.append({"name": run["flow"], **rows})
    return differences(described)


def differences(described: Sequence[Mapping[str, str]]) -> dict[str, list[str | None]]:
    """Return each name whose text is not the same in all, with each one's text, or None where it has none."""
    names = dict.fromkeys(name for rows in described for name in rows)
    texts = {name: [rows.get(name) for rows in described] for name in names}
    return {name: each for name, each in texts.items() if len(set(each)) > 1}


def inputs_of(run: Run) -> dict[str, str]:
    """Return a flow's parameters, or a script's arguments, for a list of runs. It makes no request."""
    if run["kind"] == "flow":
        return parameters_of(run)
    arguments = {} if run["kind"] == "sweep" else arguments_of(run)  # whose placeholders are no values
    shown = {(name.lstrip("-+~").replace("-", "_"), text) for name, text in arguments.items()}
    swept = run.get("combination", {})
    return {name: it for name, it in swept.items() if (name.replace("-", "_"), it) not in shown} | arguments


def command_of(run: Run) -> str:
    """Return the command as a shell takes it, or a flow's or a manifest's file. It is empty for an older run."""
    launch = run.get("launch")
    if not launch:
        return ""
    is_cut = launch["omits_arguments"] and run["kind"] in ("script", "sweep")
    return shlex.join(launch["command"]) + (" (arguments are not recorded)" if is_cut else "")


def parameters_of(run: Run) -> dict[str, str]:
    """Return the text of each of a flow's inputs. A mapping has one for each of its values, as in `config.depth`."""
    texts: dict[str, str] = {}
    for name in run["parameter_names"]:
        ref = run["constants"].get(name)
        if ref and ref.get("parts"):
            texts |= {f"{name}.{key}": text for key, text in ref["parts"]}
        elif ref:
            texts[name] = _value(ref)
    return texts


def arguments_of(run: Run) -> dict[str, str]:
    """Return a script's arguments by their names, such as `--lr` or Hydra's `model.depth`, and others by number.

    No program's syntax is known here, so the words that follow an option all count as its value.
    """
    command = run["launch"]["command"] if "launch" in run else []
    found: dict[str, list[str]] = {}
    option = ""
    unnamed = 0
    for word in command[2 if command[:1] == ["-m"] else 1 :]:
        assigned = re.fullmatch(r"(?s)([+~]*[\w./-]+)=(.*)", word)
        if assigned and not (option and not found[option] and not word.startswith("-")):
            found.setdefault(assigned[1], []).append(assigned[2])
            option = ""
        elif re.fullmatch(r"--?[^\W\d][\w.-]*", word):
            found.setdefault(word, [])
            option = word
        elif option:
            found[option].append(word)
        else:
            unnamed += 1
            found[str(unnamed)] = [word]
    return {name: (" ".join(words) or "''") if words else "given" for name, words in found.items()}


def package_of(records: RunRecords, run: Run) -> Ref | None:
    """Return the archive of the run's code, as a script's last attempt or update has left it."""
    if run["kind"] == "script":
        package = code_versions.last_package(records)
        if package:
            return package
    code = run["launch"]["code"] if "launch" in run else None
    return code["package"] if code else run["code"]


def _value(ref: Ref) -> str:
    """Return a value's text. Where that does not tell it from others, a hash does."""
    text = ref.get("text")
    if not text:
        return f"<{size_text(ref['size'])}, hash {ref['sha'][:_SHORT]}>"
    return f"{text} <hash {ref['sha'][:_SHORT]}>" if text.endswith("…") else text


def _launched(launch: LaunchRecord) -> dict[str, str]:
    rows: dict[str, str] = {}
    for name, value in launch["options"].items():
        rows |= _option(name, value)
    rows |= {f"GANGFLOW_{name}": _text(value) for name, value in launch["settings"].items()}
    rows["launched"] = _MODES.get(launch["mode"], "")
    rows["host"] = launch["host"]
    rows["folder"] = launch["folder"]
    return rows | (_commit(launch["commit"]) if launch["commit"] else {})


def _option(name: str, value: Any) -> dict[str, str]:
    """Return an option's rows, under the flag that gives it."""
    flag = _FLAGS.get(name, f"--{name.replace('_', '-')}")
    if name in _SPECS:
        specs = [spec.partition(":") for spec in reversed(value)]  # so that the strongest of a name stands
        return {f"--with {kind}": arguments or "given" for kind, _, arguments in specs}
    if name in ("kubernetes", "resources"):
        rows = {"--with kubernetes": "given"} if name == "kubernetes" else {}
        return rows | {f"--with {name}:{key}": _text(item) for key, item in value.items()}
    if name in ("env", "roles", "config", "sweep"):
        return {f"{flag} {key}": _text(item) for key, item in dict(value).items()}
    return {} if name == "name" else {flag: "given" if value is True else _text(value)}


def _commit(commit: Commit) -> dict[str, str]:
    tree = {True: "dirty", False: "clean", None: "not known"}[commit["is_dirty"]]
    return {"commit": commit["sha"] or "none yet", "branch": commit["branch"] or "", "working tree": tree}


def _of_older_run(records: RunRecords, run: Run) -> dict[str, str]:
    rows = _option("decospecs", [spec for spec in run["decospecs"] if spec])
    options = records.script_options.read() if run["kind"] == "script" else None
    if options:
        rows |= {name: text for name, text in options["plain"].items() if name.startswith("--") and text != "not set"}
    return rows | {"note": "An older gangflow started it, and recorded neither its command nor its commit."}


def _code(records: RunRecords, run: Run) -> dict[str, str]:
    package = package_of(records, run)
    code = run["launch"]["code"] if "launch" in run else None
    rows = {"code": f"{package['sha'][:_SHORT]}, {size_text(package['size'])}" if package else ""}
    if code and code["included"]:
        rows["included files"] = code["included"]["sha"][:_SHORT]
    if run["kind"] == "script":
        updates = range(1, records.code_versions.last_number() + 1)
        rows |= {f"update {number}": records.code_versions[number].require()["changes"] for number in updates}
    return rows


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return shlex.join(value)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)


def _time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
