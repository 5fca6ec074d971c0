"""Reads settings from the environment and from Metaflow's config files, so that a team's present config works."""

import json
import os
import pwd
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, overload

from gangflow.exception import GangflowError

T = TypeVar("T")
D = TypeVar("D")
PREFIXES = ("GANGFLOW_", "METAFLOW_")
ENVIRONMENT = "the environment"
# Every setting with its default, if that is a fixed one. Those of pod options are declared by `Pod`.
DEFAULTS = {
    "USER": "",
    "DEBUG": "false",
    "DEFAULT_DECOSPECS": "",
    "DEFAULT_PACKAGE_SUFFIXES": "",
    "FLOW_CONFIG": "",
    "FLOW_CONFIG_VALUE": "",
    "DEFAULT_ENVIRONMENT": "",
    "REFRESH_PACKAGES": "false",
    "DEFAULT_METADATA": "local",
    "RECORD_ARGUMENTS": "true",
    "DISRUPTIONS": "10",
    "STALL_TIMEOUT": "",
    "PDB": "false",
    "DEBUGGER_WAIT": "10m",
    "HANG_AFTER": "60s",
    "HEARTBEAT_TIMEOUT": "10s",
    "RELAY_TIMEOUT": "1h",
    "DEFAULT_DATASTORE": "local",
    "DATASTORE_SYSROOT_LOCAL": "",
    "DATASTORE_SYSROOT_S3": "",
    "DATASTORE_SYSROOT_GS": "",
    "DATASTORE_SYSROOT_AZURE": "",
    "S3_ENDPOINT_URL": "",
    "S3_REGION": "",
    "S3_VERIFY_CERTIFICATE": "",
    "AZURE_STORAGE_BLOB_SERVICE_ENDPOINT": "",
    "DEFAULT_SECRETS_BACKEND_TYPE": "",
    "DEFAULT_SECRETS_ROLE": "",
    "AWS_SECRETS_MANAGER_DEFAULT_ROLE": "",
    "AWS_SECRETS_MANAGER_DEFAULT_REGION": "",
    "GCP_SECRET_MANAGER_PREFIX": "",
    "AZURE_KEY_VAULT_PREFIX": "",
    "DATATOOLS_S3ROOT": "",
    "S3_SERVER_SIDE_ENCRYPTION": "",
    "DEFAULT_CONTAINER_IMAGE": "",
    "DEFAULT_CONTAINER_REGISTRY": "",
    "KUBERNETES_CONTAINER_REGISTRY": "",
    "KUBERNETES_PRESETS": "",
    "KUBERNETES_JOBSET": "auto",
    "DRIVER_IMAGE": "",
    "DRIVER_SERVICE_ACCOUNT": "gangflow-driver",
}
# These are not read from files. Nor is RUN_<NAME>, which gives an option of `run` or a flow's parameter.
ONLY_IN_ENVIRONMENT = (
    "HOME", "PROFILE", "TEMPDIR", "DATASTORE", "DATASTORE_ROOT", "PACKAGE_SUFFIXES", "BRANCH", "PRODUCTION",
    "ENVIRONMENT", "NOTIFY_SLACK_WEBHOOK_URL", "STANDBY_AFTER",
)  # fmt: skip


def variables(name: str) -> list[str]:
    """Return the names that the setting can be given under, the stronger first."""
    is_listed = name in DEFAULTS or name in ONLY_IN_ENVIRONMENT or name.startswith(("KUBERNETES_", "RUN_"))
    assert is_listed, f"add {name} to the list of settings"
    return [prefix + name for prefix in PREFIXES]


class Found(NamedTuple):
    """A setting's raw value, and where it was given."""

    key: str
    source: str
    value: Any


class Settings:
    """The settings of some sources, the strongest first. Within a source `GANGFLOW_X` beats `METAFLOW_X`."""

    def __init__(self, sources: Mapping[str, Mapping[str, Any]]) -> None:
        self.sources = sources

    @classmethod
    def load(cls) -> "Settings":
        """Read the environment, the nearest `.metaflow/config.json` and the profile's file, in that order."""
        sources: dict[str, Mapping[str, Any]] = {ENVIRONMENT: os.environ}
        from_environment = cls(sources)
        home = os.path.expanduser(from_environment.get("HOME", str, "~/.metaflowconfig"))
        profile = from_environment.get("PROFILE", str, "")
        global_file = os.path.join(home, f"config_{profile}.json" if profile else "config.json")
        if profile and not os.path.isfile(global_file):
            raise GangflowError(f"The profile '{profile}' needs {global_file}. Create it, or unset METAFLOW_PROFILE.")
        local = nearest_folder(".metaflow")
        files = [f"{local}/config.json", global_file] if local else [global_file]
        return cls(sources | {file: _read(file) for file in files if os.path.isfile(file)})

    def find(self, name: str) -> Found | None:
        """Return the strongest value of the setting, unparsed."""
        keys = variables(name)
        for where, source in self.sources.items():
            for key in keys:
                if key in source:
                    return Found(key, where, source[key])
        return None

    @overload
    def get(self, name: str, parse: Callable[[Any], T]) -> T: ...

    @overload
    def get(self, name: str, parse: Callable[[Any], T], default: D) -> T | D: ...

    def get(self, name: str, parse: Callable[[Any], Any], default: Any = ...) -> Any:
        """Return the parsed value. If it is unset or empty, return `default`, or with none the one in `DEFAULTS`."""
        found = self.find(name)
        if not found or found.value in ("", None):
            return parse(DEFAULTS[name]) if default is ... else default
        try:
            return parse(found.value)
        except ValueError as error:
            raise GangflowError(f"The setting {found.key} in {found.source} is not valid: {error}") from None

    def user(self) -> str:
        """Return the user's name. `root` counts only if there is no other, as under sudo."""
        names = (self.get("USER", str, ""), *map(os.environ.get, ("SUDO_USER", "USERNAME", "USER")))
        for name in names:
            if name and name != "root":
                return name
        try:
            return pwd.getpwuid(os.getuid()).pw_name
        except KeyError:
            raise GangflowError("Your user name is unknown. Set GANGFLOW_USER.") from None


def nearest_folder(name: str) -> str | None:
    """Return the folder of that name in the working directory, or in the closest one above it."""
    parts = os.getcwd().split("/")
    for end in range(len(parts), 0, -1):
        folder = "/".join([*parts[:end], name])
        if os.path.isdir(folder):
            return folder
    return None


def _read(file: str) -> dict[str, Any]:
    try:
        with open(file, "rb") as opened:
            data = opened.read()
        content = json.loads(data) if data.strip() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise GangflowError(f"The config file {file} cannot be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise GangflowError(f'The config file {file} must hold one JSON object, such as {{"METAFLOW_USER": "me"}}.')
    return {key.strip().upper(): value for key, value in content.items()}
