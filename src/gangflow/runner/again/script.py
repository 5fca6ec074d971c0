"""Makes a script's `Script` again from its record, with its paths as they are in the folder that it now runs in."""

import os
from collections.abc import Sequence

from gangflow.core.records import LaunchRecord
from gangflow.core.script import Script
from gangflow.exception import GangflowError
from gangflow.runner.again.workplace import Workplace, listed
from gangflow.runner.code.listing import is_environment, is_under
from gangflow.store import tags
from gangflow.store.runs import RunRecords


def as_recorded(records: RunRecords, launch: LaunchRecord, is_resumed: bool, arguments: Sequence[str]) -> Script:
    """Return the script with the paths of the run's machine. `launch` has no masks left."""
    options = {name: value for name, value in launch["options"].items() if name not in ("supervise", "runtime")}
    unknown = sorted(options.keys() - Script._fields)
    if unknown:
        raise GangflowError(f"Run {records} has the option {unknown[0]}, which this gangflow lacks. Upgrade gangflow.")
    script = Script([*launch["command"], *arguments], **options)
    script = script._replace(tags=tags.read(records, records.run()))
    if script.sweep:  # whose name and --from are those of its combinations
        return script._replace(resume=str(records) if is_resumed else None)
    script = script._replace(name=records.flow)
    return script._replace(resume=str(records), from_run=None) if is_resumed else script


def placed(script: Script, workplace: Workplace, added: int) -> Script:
    """Return the script for the workplace, which has been entered. Its last `added` words are the user's new ones."""
    recorded = list(script.command[: len(script.command) - added])
    if script.resume:
        _keep_outside_folders(workplace)
    elif workplace.copy and script.kubernetes is None:
        _bring_in_outside_folders(workplace, recorded)
    command = [_program(recorded[0], workplace), *map(workplace.moved, recorded[1:])]
    return script._replace(
        command=[*command, *script.command[len(recorded) :]],
        env={name: workplace.moved(value) for name, value in script.env.items()},
        output=list(map(workplace.moved_path, listed(script.output))),
        checkpoint_dir=list(map(workplace.moved_path, listed(script.checkpoint_dir))),
        include=list(dict.fromkeys(map(workplace.moved_path, workplace.include))),
        requirements=script.requirements and workplace.moved_path(script.requirements),
    )


def _program(word: str, workplace: Workplace) -> str:
    """Return the command's first word. No environment is stored, so a program of one is the original, or on PATH."""
    original = workplace.as_it_was(word)
    moved = workplace.moved(word)
    if "/" not in word or original == workplace.file or os.path.exists(moved):
        return moved
    if is_environment(os.path.dirname(os.path.dirname(original))):
        return original
    return os.path.basename(word) if os.path.basename(os.path.dirname(word)) == "bin" else moved


def _keep_outside_folders(workplace: Workplace) -> None:
    """Leave the durable folders outside the working folder where they were. The store knows them by those paths."""
    for path in workplace.durable:
        if os.path.isabs(path) and not is_under(workplace.as_it_was(path), [workplace.as_it_was(".")]):
            workplace.moves[os.path.normpath(path)] = os.path.normpath(path)


def _bring_in_outside_folders(workplace: Workplace, command: Sequence[str]) -> None:
    """Keep a local rerun from writing into the durable folders of the run that it repeats."""
    assert workplace.copy
    for path in workplace.durable:
        now = os.path.realpath(workplace.moved_path(path))
        if is_under(now, [str(workplace.copy.top)]) or not os.path.isdir(now) or not os.listdir(now):
            continue
        original = workplace.as_it_was(path)
        inside = os.path.abspath(f"outside{original}")
        workplace.moves[original] = inside
        if not os.path.isabs(path) or not any(inside in workplace.moved(word) for word in command):
            raise GangflowError(
                f"The script would write into {now}, which has files. Move them away, or run it in place with --here."
            )
        workplace.notices.append(f"What it wrote to {path} now goes to outside{original} there.")
