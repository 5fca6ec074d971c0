"""The environment variables that say where a bucket is and who uses it.

A store keeps those that it was opened with, since a step may set others for its own data. obstore and boto3 take them
only from the process's environment, so they are put there for as long as it takes to make a client.
"""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping

_NAME = re.compile(
    r"(AWS|AZURE|IDENTITY|MSI|GOOGLE|CLOUDSDK|GCE_METADATA|SSL_CERT|METAFLOW_S3|GANGFLOW_S3)_.*"
    r"|SERVICE_ACCOUNT|HOME|(?i:(https?|all|no)_proxy)"
)
# A supervised manifest's pod has a second copy of the variables of the setting `secrets`, and of its template's.
OF_STORE = "GANGFLOW_OF_STORE_"
OF_TEMPLATE = "GANGFLOW_OF_TEMPLATE_"
_AWS = "AWS_"
_changing = threading.RLock()
os.register_at_fork(before=_changing.acquire, after_in_parent=_changing.release, after_in_child=_changing.release)


def present() -> dict[str, str]:
    """Return those that this process has now."""
    return {name: value for name, value in os.environ.copy().items() if _NAME.fullmatch(name)}


def for_store() -> dict[str, str]:
    """Return those with which this pod opens its store. A manifest's own AWS variables give way to the store's keys."""
    given = _aws_copies(os.environ, OF_STORE)
    if "AWS_ACCESS_KEY_ID" not in given:
        return present()
    theirs = _aws_copies(os.environ, OF_TEMPLATE)
    return {name: value for name, value in present().items() if name not in theirs} | given


def for_replica(environment: Mapping[str, str]) -> dict[str, str]:
    """Return a pod's environment for a manifest's command. If that has an AWS login, it gets none of the store's."""
    theirs = _aws_copies(environment, OF_TEMPLATE)
    has_login = theirs.keys() & {"AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_SHARED_CREDENTIALS_FILE"}
    hidden = _aws_copies(environment, OF_STORE).items() - theirs.items() if has_login else set()
    kept = (pair for pair in environment.items() if pair not in hidden)
    return {name: value for name, value in kept if not name.startswith((OF_STORE, OF_TEMPLATE))}


def _aws_copies(environment: Mapping[str, str], prefix: str) -> dict[str, str]:
    return {name.removeprefix(prefix): value for name, value in environment.items() if name.startswith(prefix + _AWS)}


def environment_with(variables: Mapping[str, str]) -> dict[str, str]:
    """Return this process's environment, with these in place of its own."""
    return {name: value for name, value in os.environ.copy().items() if not _NAME.fullmatch(name)} | dict(variables)


@contextlib.contextmanager
def in_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Have these in place of the process's own, for a block that runs before the step does."""
    own = present()
    _change(own, variables, os.environ.__setitem__, os.environ.__delitem__)
    try:
        yield
    finally:
        _change(present(), own, os.environ.__setitem__, os.environ.__delitem__)


@contextlib.contextmanager
def in_native_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Show these to native code, such as obstore. `os.environ`, which the step's threads may be reading, stays."""
    with _changing:
        _change(present(), variables, os.putenv, os.unsetenv)
        try:
            yield
        finally:
            _change(variables, present(), os.putenv, os.unsetenv)


def _change(
    old: Mapping[str, str], new: Mapping[str, str], put: Callable[[str, str], None], remove: Callable[[str], None]
) -> None:
    for name in old.keys() - new.keys():
        remove(name)
    for name, value in new.items() - old.items():
        put(name, value)
