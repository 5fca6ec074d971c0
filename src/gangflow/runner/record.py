"""Makes the record of how a run was started: its command, its options, its commit and its code.

Whatever the user has typed goes through a `Masker` here. `store/description.py` reads the record.
"""

import itertools
import json
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gangflow.core import debug, masking, secrets, values
from gangflow.core.masking import Masker
from gangflow.core.previews import preview
from gangflow.core.records import MASK, LaunchRecord, Ref, StoredCode
from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError, StoreError
from gangflow.runner.code import editables, git
from gangflow.runner.code.code_package import Package, Request, choose, only_the_file
from gangflow.runner.code.listing import absolute, is_under
from gangflow.store.base import Store
from gangflow.store.blobs import Blobs

SETTINGS = ("DEFAULT_PACKAGE_SUFFIXES", "DEFAULT_ENVIRONMENT", "DISRUPTIONS", "STALL_TIMEOUT")
SETTINGS_OF_PODS = (
    "DEFAULT_CONTAINER_IMAGE", "DEFAULT_CONTAINER_REGISTRY", "KUBERNETES_CONTAINER_REGISTRY", "KUBERNETES_PRESETS",
    "KUBERNETES_JOBSET",
)  # fmt: skip
_LOOKED_AT = 2000  # characters of a parameter
_MAX_PARTS = 500  # a larger mapping has only its text
_MAX_DEPTH = 10


def keeps_arguments(settings: Settings) -> bool:
    return settings.get("RECORD_ARGUMENTS", values.boolean)


class Recorder:
    """Fills in one run's `record`. Making one asks git, so make it before the run can change any file."""

    def __init__(
        self,
        settings: Settings,
        file: Path | None,
        has_pods: bool,
        script: Script | None = None,
        like: LaunchRecord | None = None,
    ) -> None:
        """`file` is the script, the flow's file or the manifest. `like` gives the commit and the code."""
        folders = [Path(absolute(file)).parent, Path.cwd()] if file else [Path.cwd()]
        given = {name: os.environ[name] for name in script.secrets} if script else {}
        env = {name: str(value) for name, value in script.env.items()} if script else {}
        # The record has the script's path anyway, and a rerun with another value is not to run another file.
        path = absolute(file) if file else os.getcwd()
        env = {name: value for name, value in env.items() if value not in path}
        self._masker = Masker(masking.secret_values(given, env, os.environ))
        self.record: LaunchRecord = {
            "command": [],
            "options": {},
            "settings": self._settings(settings, has_pods),
            "masked": self._masker.masked,
            "omits_arguments": not keeps_arguments(settings),
            "mode": "attached",
            "host": socket.gethostname(),
            "folder": os.getcwd(),
            "home": absolute("~"),
            "commit": like["commit"] if like else git.commit_of(folders),
            "code": like["code"] if like else None,
        }

    def of_script(self, script: Script) -> LaunchRecord:
        words = [str(word) for word in script.command]
        if self.record["omits_arguments"]:
            words = words[:2] if words[0] == "-m" else words[:1]
        self.record["command"] = self._masker.command(words, ["command"])
        given = _differing(script._asdict(), Script._field_defaults)
        for name in ("command", "resume", "tags"):
            given.pop(name, None)
        for name, value in given.items():
            self.record["options"][name] = self._option(name, value)
        return self.record

    def of_file(self, path: str, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> LaunchRecord:
        """Return the record of a flow or a manifest."""
        self.record["command"] = [path]
        for name, value in _differing(options, defaults).items():
            self.record["options"][name] = self._option(name, value)
        return self.record

    def add_manifest(self, job: Mapping[str, Any]) -> None:
        if not self.record["omits_arguments"]:
            self.record["manifest"] = self._masker.tree(_as_json(job), ["manifest"], "the manifest")

    def _option(self, name: str, value: Any) -> Any:
        path: masking.Path = ["options", name]
        label = f"--{name.replace('_', '-')}"
        if name == "env":
            return {key: self._masker.whole([*path, key], f"--env {key}", key) for key in value}
        if name in ("specs", "decospecs"):
            return [self._spec(spec, [*path, number]) for number, spec in enumerate(value)]
        if name == "node_check" and self.record["omits_arguments"]:
            return self._masker.whole(path, label)
        return value if name in ("secrets", "name") else self._without_variables(value, path, label)

    def _spec(self, spec: str, path: masking.Path) -> str:
        name, colon, _ = spec.partition(":")
        if colon and secrets.spec_may_hold_secrets(spec):
            return self._masker.whole(path, f"the arguments of --with {name}", prefix=f"{name}:")
        return self._masker.text(spec, path, f"--with {name}")

    def _without_variables(self, value: Any, path: masking.Path, label: str, name: str = "") -> Any:
        """Return an option with masks. The variables of a pod overlay count as those of --env do."""
        if isinstance(value, dict) and name == "env" and "value" in value:
            variable = str(value.get("name"))
            return {**value, "value": self._masker.whole([*path, "value"], f"{variable} in {label}", variable)}
        if isinstance(value, dict) and secrets.spec_may_hold_secrets(json.dumps(value)):
            return {key: self._without_variables(item, [*path, key], label, key) for key, item in value.items()}
        if isinstance(value, list) and (name == "env" or secrets.spec_may_hold_secrets(json.dumps(value))):
            return [self._without_variables(item, [*path, number], label, name) for number, item in enumerate(value)]
        if isinstance(value, str) and value.lstrip().startswith("{") and secrets.spec_may_hold_secrets(value):
            return self._masker.whole(path, label if name in label else f"{name} in {label}")
        return self._masker.tree(value, path, label, name)

    def _settings(self, settings: Settings, has_pods: bool) -> dict[str, Any]:
        names = list(SETTINGS)
        if has_pods:
            from gangflow.core import pod  # a local run does not pay for the import

            names += [*SETTINGS_OF_PODS, *map(pod.setting_name, pod.OPTIONS)]
        recorded = {}
        for name in names:
            found = settings.find(name)
            if found and found.value not in ("", None):
                recorded[name] = self._without_variables(found.value, ["settings", name], f"GANGFLOW_{name}", name)
        return recorded


def with_texts(ref: Ref, name: str, value: object) -> Ref:
    """Return the reference of a flow's input with its text, masked as an argument is, and with a mapping's parts."""
    if "secrets" in ref:
        return ref
    masker = Masker(masking.secret_values({}, {}, os.environ))

    def text_of(name: str, value: object, is_secret: bool) -> str | None:
        if isinstance(value, str):  # before it is cut
            value = masker.text(value[:_LOOKED_AT], [], "", name)
        text = MASK if is_secret else preview("", value)
        return text and masker.text(text, [], "").replace(repr(MASK), MASK)

    parts = list(itertools.islice(_parts(name, value), _MAX_PARTS + 1))
    ref = ref.copy()
    if isinstance(value, dict) and len(parts) <= _MAX_PARTS and any(path for path, _, _ in parts):
        ref["parts"] = [[".".join(path), text_of(path[-1], item, is_secret) or "…"] for path, item, is_secret in parts]
    text = text_of(name, value, masking.may_be_a_credential(name, value))
    if text:
        ref["text"] = text
    return ref


def _parts(name: str, value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], object, bool]]:
    """Yield the values in nested mappings, each with its keys and with whether it may be a credential."""
    is_secret = masking.may_be_a_credential(name, value)
    if is_secret or not isinstance(value, dict) or not value or len(path) == _MAX_DEPTH:
        yield path, value, is_secret
        return
    for key, item in dict.items(value):
        yield from _parts(str(key), item, (*path, str(key)))


def stored_code(
    package: Package, archive: Ref, imported: Sequence[str], included: Ref | None, is_sent: bool
) -> StoredCode:
    """Describe a package that is in the store. `imported` has absolute paths."""
    return {
        "package": archive,
        "root": package.root,
        "folder": package.name(os.getcwd()),
        "file": package.name(package.file) if package.file else None,
        "imported": [package.name(path) for path in imported if is_under(path, [package.root])],
        "included": included,
        "is_sent": is_sent,
    }


def store_small_copy(store: Store, request: Request, pythonpath: str) -> StoredCode | None:
    """Store a copy of the files that a local run reads in place. The run goes on without one if that fails."""
    imported = editables.search_path(pythonpath)
    try:
        try:
            with git.impatient():
                package = choose(request)
                archive = package.archive()
        except GangflowError as error:
            debug.log("Only the script is copied: %s", error)
            package = only_the_file(request)
            archive = package.archive(with_git=False)
    except (GangflowError, OSError) as error:
        debug.log("The code is not copied: %s", error)
        return None
    with debug.ignoring(StoreError):  # the run's next write says what is wrong
        return stored_code(package, Blobs(store).write([archive]), imported, None, is_sent=False)
    return None


def _differing(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return, as JSON, the options that were given. An empty `kubernetes` was, since it means to run in pods."""
    given = {}
    for name, value in _as_json(options).items():
        is_empty = value in (None, [], {}) and (name != "kubernetes" or value is None)
        if not is_empty and str(value) != str(defaults.get(name)):
            given[name] = value
    return given


def _as_json(value: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(value, default=lambda it: dict(it) if isinstance(it, Mapping) else str(it))))
