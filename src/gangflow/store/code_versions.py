"""The versions of a script's code. Its launcher records version 0, and each `gangflow update` the next.

The records alone decide which code an attempt gets, so a new leader, a new driver and a launcher that is away all
agree. Each version has the whole of the task's budgets, since the failures of older code say nothing about it.
"""

from gangflow.core.gang import TaskSpec
from gangflow.core.records import CodeVersion, Ref, Start
from gangflow.store.runs import RunRecords


def number_of(task_spec: TaskSpec) -> int:
    return task_spec["program"].get("version", 0)


def applied(task_spec: TaskSpec, version: CodeVersion, since: int) -> TaskSpec:
    """Return the task with that code, and with budgets that count from the attempt `since`."""
    program = task_spec["program"].copy()
    if version["number"] > number_of(task_spec):  # a launcher that has taken over has packed newer files
        program["version"] = version["number"]
        layout = program.get("layout")
        if program["code"] and layout:  # a local task reads its files in place
            program["code"] = version["code"]
            program["layout"] = {**layout, "included": version["included"]}
    policy = task_spec["policy"].copy()
    policy["since"] = max(policy["since"], since)
    return {**task_spec, "program": program, "policy": policy}


def newest(records: RunRecords, task_spec: TaskSpec) -> TaskSpec:
    """Return the task as its last update has left it."""
    number = 0 if task_spec["program"]["path"] else records.code_versions.last_number()
    if not number:
        return task_spec
    task = task_spec["task"]
    since = len(records.attempts_of(task).started)
    while since and records.start(task, since - 1).require().get("version") == number:
        since -= 1
    return applied(task_spec, records.code_versions[number].require(), since)


def has_newer(records: RunRecords, task: str, attempt: int) -> bool:
    """Return whether there is an update that this attempt did not have."""
    number = records.start(task, attempt).require().get("version")
    return number is not None and records.code_versions[number + 1].exists()


def current(records: RunRecords) -> CodeVersion | None:
    """Return the newest version, with the folder and the files of a launcher that has taken over since."""
    number = records.code_versions.last_number()
    taken_over = records.taken_over_code.read()
    return taken_over if taken_over and taken_over["number"] == number else records.code_versions[number].read()


def last_start(records: RunRecords) -> Start | None:
    """Return the start record of a script's last attempt."""
    started = records.attempts_of(records.flow).started
    return records.start(records.flow, max(started)).require() if started else None


def with_code(start: Start, task_spec: TaskSpec) -> Start:
    """Return the start record with the code that its attempt runs."""
    start = start.copy()
    if task_spec["program"]["code"]:
        start["code"] = task_spec["program"]["code"]
    if not task_spec["program"]["path"]:
        start["version"] = number_of(task_spec)
    return start


def package_of(records: RunRecords, start: Start) -> Ref | None:
    """Return the code package of an attempt, if one was stored."""
    if "code" in start:
        return start["code"]
    in_place = records.attempt_code[start["attempt"]].read()
    if in_place:
        return in_place["code"]
    version = records.code_versions[start.get("version", 0)].read()
    return version["code"] if version else records.run()["code"]


def last_package(records: RunRecords) -> Ref | None:
    """Return the code package of a script's last attempt, or of an update that no attempt has had."""
    version = records.code_versions[records.code_versions.last_number()].read()
    start = last_start(records)
    if version and start and start.get("version", 0) == version["number"]:
        return package_of(records, start) or version["code"]
    return version["code"] if version else None
