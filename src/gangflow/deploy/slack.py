"""Tells a Slack channel how an unattended run has ended."""

import html
import json
from typing import NamedTuple

from gangflow.core.events import Emit
from gangflow.core.records import End
from gangflow.store.commands import on_run
from gangflow.store.runs import RunRecords


class Slack(NamedTuple):
    """An incoming webhook, and the outcomes of which it is told."""

    url: str  # a credential
    on_success: bool
    on_error: bool

    def tell(self, run: RunRecords, end: End, emit: Emit) -> None:
        """Post the run's end, if that is wanted. A post that fails is only a notice."""
        is_wanted = self.on_success if end["state"] == "succeeded" else self.on_error
        if not is_wanted:
            return
        import http.client  # these load ssl, which most pods never need
        import urllib.request

        text = html.escape(_message(run, end), quote=False)  # or `<!channel>` in an error would notify everyone
        body = json.dumps({"text": text}).encode()
        try:
            request = urllib.request.Request(self.url, body, {"Content-Type": "application/json"})
            urllib.request.urlopen(request, timeout=20).close()
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", type(error).__name__)  # which never holds the URL
            emit({"kind": "notice", "text": f"Slack could not be told of the run's end: {reason}."})


def _message(run: RunRecords, end: End) -> str:
    report = end["report"]
    if report:
        first_line = report["cause"]["message"].partition("\n")[0][:300]
        return f"Run {run} failed in '{report['step']}': {first_line}\nSee {on_run(run, 'why')}."
    if end["state"] == "stopped":
        return f"Run {run} was stopped."
    return f"Run {run} {end['state']}."
