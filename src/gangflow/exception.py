"""The errors that users meet.

Each message names the cause and the fix, so none is shown with our traceback. Stored runs hold pickles that name this
module and its classes, so neither may be renamed.
"""

from collections.abc import Iterable
from typing import Any


class GangflowError(Exception):
    """A problem that the user can put right."""

    def __init__(self, msg: object = "", *more: object) -> None:
        super().__init__(msg, *more)
        self.message = msg  # both names are those of Metaflow's base class


class StoreError(GangflowError):
    """The store could not be read or written."""


class TimeoutException(GangflowError):
    """Raised inside a step whose `@timeout` has passed."""


class CallFailed(GangflowError):
    """The run of a `gangflow.call` has failed, or was stopped from elsewhere. The message is its report."""

    def __init__(self, msg: str, run: str = "", state: str = "failed", report: Any = None) -> None:
        super().__init__(msg)
        self.run = run  # NAME/ID, as `resume=` and the `gangflow` commands take it
        self.state = state
        self.report = report  # as `gangflow why --json` gives it


class _MergeError(GangflowError):
    """`merge_artifacts` cannot merge `artifact_names`."""

    def __init__(self, message: str, artifact_names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.artifact_names = list(artifact_names)


class UnhandledInMergeArtifactsException(_MergeError):
    """The inputs of a join disagree about `artifact_names`."""


class MissingInMergeArtifactsException(_MergeError):
    """No input of a join has the included `artifact_names`."""


class CaughtException(Exception):
    """What `@catch(var=...)` stores. Stored runs pickle it under this module and name."""

    def __init__(self, type: str, exception: str, stacktrace: str) -> None:
        super().__init__(type, exception, stacktrace)
        self.type = type
        self.exception = exception
        self.stacktrace = stacktrace

    def __str__(self) -> str:
        return self.stacktrace or f"{self.type}: {self.exception}"


class FailureHandledByCatch(GangflowError):
    """The `type` that `@catch` reports when a task died without raising."""


class MetaflowNotFound(GangflowError):
    """The store has no such flow, run, step, task or artifact."""


class MetaflowInvalidPathspec(GangflowError):
    """The pathspec has the wrong form for its kind of object."""


class MetaflowNamespaceMismatch(GangflowError):
    """The object exists, outside the client's namespace."""


class MetaflowTaggingError(GangflowError):
    """A run's tags cannot be changed in that way."""


MetaflowException = GangflowError  # this module stands in for `metaflow.exception`


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests what a misspelt name may have meant."""
    import difflib  # every process imports this module, and few make a mistake

    choices = sorted(known)
    match = difflib.get_close_matches(name.lower(), choices, n=1)
    return f"Did you mean '{match[0]}'?" if match else f"Allowed: {', '.join(choices) or 'none'}."
