"""Records how a script's files were chosen, so that `gangflow update` can choose them again by the same rules."""

import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING

from gangflow.core.gang import Packages
from gangflow.core.records import CodeVersion, LaunchRecord, Run, Source
from gangflow.core.script import Script
from gangflow.runner.code.code_package import Request
from gangflow.runner.record import store_small_copy
from gangflow.runner.script import resume
from gangflow.runner.script.plan import ScriptPlan
from gangflow.store.runs import RunRecords

if TYPE_CHECKING:
    from gangflow.runner.sending import Sending


def record(
    records: RunRecords, run: Run, started: LaunchRecord, script: Script, plan: ScriptPlan, sending: "Sending | None"
) -> None:
    """Record the launcher's code. A local run stores a copy of its files here, and notes it in `started`."""
    is_taken_over = records.code_versions[0].exists()
    source: Source = {
        "host": socket.gethostname(),
        "folder": os.getcwd(),
        "root": sending.package.root if sending else None,
        "file": str(plan.file) if plan.file else None,
        "include": plan.include,
        "exclude": plan.exclude,
        "durable": plan.folders.paths,
        "projects": plan.project_folders,
        "imported": sending.imported if sending else [],
        "requirements": script.requirements and os.fspath(script.requirements),
        "packages": digest_of(plan.packages, records),
    }
    if plan.request().only_included:
        source["only_included"] = True
    if not sending:
        started["code"] = store_small_copy(records.store, request_of(source), os.environ.get("PYTHONPATH", ""))
    code = started["code"]
    version: CodeVersion = {
        "number": 0,
        "user": run["user"],
        "source": source,
        "code": code["package"] if code else None,
        "included": code["included"] if code else None,
        "changes": "",
    }
    if not is_taken_over:
        records.code_versions[0].create(version)
    elif _fits_its_gang(run, started):  # a new version would restart the gang
        records.taken_over_code.overwrite({**version, "number": records.code_versions.last_number()})


def _fits_its_gang(run: Run, started: LaunchRecord) -> bool:
    """Return whether a new launcher's files lie as those of the run's pods do, so that it can update them."""
    old = run["launch"]["code"] if "launch" in run else None
    new = started["code"]
    return run["local"] or not old or not new or (old["folder"], old["file"]) == (new["folder"], new["file"])


def request_of(source: Source) -> Request:
    """Return the request for the source's files. A local run reads what `--include` names in place."""
    is_local = source["root"] is None
    return Request(
        Path(source["file"]) if source["file"] else None,
        include=[] if is_local else source["include"],
        exclude=source["exclude"] + source["include"] if is_local else source["exclude"],
        durable=source["durable"],
        projects=source["projects"],
        imported=source["imported"],
        is_local=is_local,
        only_included=source.get("only_included", False),
    )


def digest_of(packages: Packages | None, records: RunRecords) -> str:
    """Return a digest of what is to be installed. It is one that hides a token in a URL."""
    return resume.digest(packages, salt=records.id) if packages else ""
