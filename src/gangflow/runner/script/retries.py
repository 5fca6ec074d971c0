"""Records the code of a local script's later attempts. They read the user's files in place, which may be edited."""

from concurrent.futures import ThreadPoolExecutor

from gangflow.core import debug
from gangflow.core.events import Event
from gangflow.exception import GangflowError
from gangflow.runner.code.code_package import SUFFIXES, choose
from gangflow.runner.script.source import request_of
from gangflow.store import code_versions
from gangflow.store.blobs import Blobs
from gangflow.store.runs import RunRecords


class RetryRecorder:
    """Packs the files again, in a thread, as each attempt after the first begins."""

    def __init__(self, records: RunRecords) -> None:
        self._records = records
        self._thread = ThreadPoolExecutor(1)

    def hear(self, event: Event) -> None:
        if event["kind"] == "started" and event["attempt"]:
            self._thread.submit(self._try_to_record, event["attempt"])

    def close(self) -> None:
        self._thread.shutdown()

    def _try_to_record(self, attempt: int) -> None:
        try:
            self._record(attempt)
        except (GangflowError, OSError) as error:
            debug.log("The code of attempt %d is not copied: %s", attempt, error)
            self._records.attempt_code[attempt].overwrite({"code": None, "changes": "not known"})

    def _record(self, attempt: int) -> None:
        from gangflow.runner.script.update import changes_between, digests_of  # a run with no retry does not pay

        records = self._records
        blobs = Blobs(records.store)
        version = code_versions.current(records)
        if not version or not version["code"]:
            return
        package = choose(request_of(version["source"]))
        stored = digests_of(b"".join(blobs.read(version["code"])))
        # Any other new file is most likely one that the script has written.
        files = {path: it for path, it in package.code.items() if package.name(path) in stored or _is_code(path)}
        archive = package._replace(code=files).archive()
        earlier = code_versions.package_of(records, records.start(records.flow, attempt - 1).require())
        before = digests_of(b"".join(blobs.read(earlier))) if earlier else {}
        changes = changes_between(before, digests_of(archive), package)
        records.attempt_code[attempt].overwrite({"code": blobs.write([archive]), "changes": changes.describe()})


def _is_code(path: str) -> bool:
    return path.endswith((*SUFFIXES, ".sh"))
