"""Recalls how a run was started: its record with the masks filled in, and its settings."""

import json
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gangflow.core import masking, pod
from gangflow.core.records import LaunchRecord, Masked, Run
from gangflow.core.settings import Settings, variables
from gangflow.exception import GangflowError
from gangflow.runner.record import SETTINGS, SETTINGS_OF_PODS
from gangflow.store.commands import store_options
from gangflow.store.runs import RunRecords

MASKED_PREFIX = "GANGFLOW_MASKED_"
_ARGUMENTS = f"{MASKED_PREFIX}ARGUMENTS"
# This machine's values of these hold. A failure's advice says to raise the first two, and --keep-warm sets the last.
_OWN = ("DISRUPTIONS", "STALL_TIMEOUT", "KUBERNETES_KEEP_WARM")


class Question(NamedTuple):
    """A value that a run has not stored."""

    label: str
    variable: str  # which gives it


Ask = Callable[[Sequence[Question]], list[str]]


def launch_of(records: RunRecords, run: Run) -> LaunchRecord:
    """Return the run's record, or raise with the way to go on from a run that cannot be started from one."""
    if "call" in run:
        raise GangflowError(
            f"Run {records} is a function's, whose values go to its caller. "
            f"Call it again from Python, and to go on from this run give resume={str(records)!r}."
        )
    if "launch" in run:
        return run["launch"]
    store = store_options(records.store)
    flow = shlex.join([*store, "resume", "--origin-run-id", records.id])
    script = shlex.join([*store, "--resume", str(records)])
    instead = {
        "flow": f"To go on from it, start its file with these arguments: {flow}",
        "script": f"To go on from it, give its command again with these options: {script}",
        "manifest": "Run its file again.",
    }[run["kind"]]
    raise GangflowError(f"An older gangflow started run {records}, and did not record its command. {instead}")


def completed(
    run: Run, launch: LaunchRecord, known: Mapping[str, str], ask: Ask, say: Callable[[str], None]
) -> LaunchRecord:
    """Return the record with all that it left out. `known` and the variables give what they can, and `ask` the rest.

    `say` is told what the variables have given, since they may have changed, or be meant for another run.

    The secrets become variables of this process, where a script takes them from, and where the new run's record looks
    for what to mask.
    """
    secrets = [Question(f"--secret {name}", name) for name in launch["options"].get("secrets", ())]
    masks = {_key(place): _question(place, launch) for place in launch["masked"]}
    lacks_arguments = launch["omits_arguments"] and run["kind"] in ("script", "sweep")
    arguments = [Question(f"the arguments of {launch['command'][-1]}", _ARGUMENTS)] if lacks_arguments else []
    answers = {**os.environ, **known}
    lacking: dict[str, Question] = {}
    taken = []
    for question in (*secrets, *masks.values(), *arguments):
        if question.variable not in answers:
            lacking.setdefault(question.variable, question)
        elif question.label != f"--env {question.variable}" or question.variable not in known:
            is_named = question.variable in question.label
            taken.append(question.label if is_named else f"{question.label} (${question.variable})")
    if lacking:
        answers |= dict(zip(lacking, ask(list(lacking.values())), strict=True))
    if taken:
        say(f"These were not stored, and have the present values of your variables: {', '.join(dict.fromkeys(taken))}.")
    hidden = [it.variable for it in masks.values() if masking.names_a_credential(it.variable)]
    os.environ.update({name: answers[name] for name in (*(it.variable for it in secrets), *hidden)})
    for name in [name for name in os.environ if name.startswith(MASKED_PREFIX)]:
        del os.environ[name]  # no task is to inherit it
    whole = masking.filled(launch, lambda place: answers[masks[_key(place)].variable])
    try:
        whole["command"] += shlex.split(answers[_ARGUMENTS]) if lacks_arguments else []
    except ValueError as error:
        raise GangflowError(f"The arguments cannot be split as a shell would: {error}.") from None
    return whole


def _key(place: Masked) -> str:
    return f"{place['path']} {place['offset']}"


def _question(place: Masked, launch: LaunchRecord) -> Question:
    unnamed = [each for each in launch["masked"] if not each["variable"]]
    return Question(place["label"], place["variable"] or f"{MASKED_PREFIX}{unnamed.index(place) + 1}")


def adopt_settings(records: RunRecords, launch: LaunchRecord) -> list[str]:
    """Set this process's variables so that the run's settings hold. Return this machine's that they overrule."""
    here = Settings.load()
    wanted = {name: it if isinstance(it, str) else json.dumps(it) for name, it in launch["settings"].items()}
    wanted |= _place_of(records)
    for image in records.images.read_all().values():
        if re.search(r"(^|/)python:3\.\d+$", image["image"]):  # the default follows the launcher's Python
            wanted.setdefault("DEFAULT_CONTAINER_IMAGE", image["image"])
    names = [*SETTINGS, "DEFAULT_DECOSPECS"]  # those are among a flow's options
    if wanted.keys() - set(SETTINGS):
        names += [*SETTINGS_OF_PODS, *map(pod.setting_name, pod.OPTIONS)]
    overruled = []
    for name in dict.fromkeys([*wanted, *names]):
        found = here.find(name)
        own = found.value if found and found.value is not None else ""
        if own and name in _OWN:
            continue
        is_same = own in (wanted.get(name, ""), launch["settings"].get(name, ""))
        if own and not is_same and name != "DEFAULT_DECOSPECS" and found:
            overruled.append(found.key)
        if own or name in wanted:
            os.environ[variables(name)[0]] = wanted.get(name, "")
    return overruled


def _place_of(records: RunRecords) -> dict[str, str]:
    """Return the settings for the run's context and namespace, which a kubeconfig may have chosen."""
    places = {(site["context"], site["namespace"]) for site in records.sites.read_all().values()}
    owner = records.owner.read()
    manifest = records.manifest_root.read()
    if owner:  # its pods know no context
        places = {(owner["context"], owner["namespace"])}
    if manifest:
        places = {(manifest["context"], manifest["root"]["metadata"]["namespace"])}
    found = {}
    for name, each in zip(("KUBERNETES_CONTEXT", "KUBERNETES_NAMESPACE"), zip(*places, strict=True), strict=False):
        if len(set(each)) == 1 and each[0]:
            found[name] = each[0]
    return found
