"""Kubeflow Trainer's progress protocol. `test_runs.py` has Hugging Face's real client."""

import asyncio
import http.client
import json
import math
import socket
import urllib.request

import pytest

from gangflow.core.metrics import past_proxy
from gangflow.gang.metrics import rank, trainer_status
from support import flows


def status(percentage=50, **values):
    return {"progressPercentage": percentage, "metrics": [{"name": k, "value": str(v)} for k, v in values.items()]}


def test_a_repeated_value_is_no_point_and_a_nan_that_the_trainer_filters_is_one(batch):
    reports = trainer_status.Reports()
    reports.add(batch, status(total_steps=100), 0)
    reports.add(batch, status(current_step=10, loss=2, eval_loss=3, phase="warm"), 5)
    reports.add(batch, status(current_step=20, loss=1, eval_loss=3), 10)
    reports.add(batch, status(current_step=30, loss=0.0, grad_norm="nan", eval_loss=3), 15)
    reports.add(batch, status(current_step=40, loss=0.0, grad_norm="nan", eval_loss=3), 20)
    assert str(batch.points["loss"]) == str([(10, 2.0), (20, 1.0), (30, math.nan)])
    assert batch.points["eval_loss"] == [(10, 3)] and batch.step == (40, 20) and batch.total_steps == 100


@pytest.mark.parametrize(("steps", "last"), [((80, 90), 100), ((10, 20), 20), ((), None)])
def test_the_last_report_is_put_at_the_last_step_unless_training_stopped_early(batch, steps, last):
    reports = trainer_status.Reports()
    reports.add(batch, status(0, total_steps=100), 0)
    for number, step in enumerate(steps, 1):
        reports.add(batch, status(current_step=step), 5 * number)
    reports.add(batch, status(100, train_loss=1), 600)  # after a long save
    assert batch.points == {"train_loss": [(last, 1)]}


def test_the_server_answers_as_the_controller_does(batch):
    good = json.dumps({"trainerStatus": status(current_step=1, loss=2) | {"estimatedRemainingSeconds": 7}})

    def post(body, token="right", path=rank.URL_PATH, **headers):
        connection = http.client.HTTPConnection(*listener.getsockname())
        connection.request("POST", path, body, {"Authorization": f"Bearer {token}", **headers})
        with connection.getresponse() as reply:
            return reply.status

    def posts():
        bad = ["", "[]", "{}", '{"trainerStatus": 1}', '{"trainerStatus": {"metrics": [1]}}']
        assert [post(body) for body in bad] == [422] * len(bad)
        assert post(None, **{"Content-Length": "65537"}) == 422
        assert (post(good, token="wröng"), post(good, path="/other"), sent) == (403, 404, [])
        assert post(good) == 200

    async def serving():
        server = await trainer_status.serve(listener, "right", lambda: batch, sent.append)
        await asyncio.to_thread(posts)
        server.close()

    sent = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(serving())
    assert batch.points == {"loss": [(1, 2)]} and batch.seconds_left == 7


@pytest.mark.parametrize(
    "given", [{}, {"NO_PROXY": "corp"}, {"no_proxy": "corp", "NO_PROXY": "corp"}, {"no_proxy": "*"}]
)
def test_reports_do_not_go_to_a_proxy(monkeypatch, given):
    given = {"http_proxy": "http://proxy.invalid", **given}
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    for name, value in (given | past_proxy("http://127.0.0.1:9/status", given)).items():
        monkeypatch.setenv(name, value)
    assert urllib.request.proxy_bypass_environment("127.0.0.1:9")
    assert bool(urllib.request.proxy_bypass_environment("corp")) == (len(given) > 1)
    assert not past_proxy("http://127.0.0.1:9/status", {})
    if len(given) == 1:
        monkeypatch.setenv("NO_PROXY", "later")
        assert urllib.request.proxy_bypass_environment("later")


def test_the_hosts_that_a_flows_file_exempts_from_the_proxy_stay_exempt(project):
    body = """
        address = os.environ["KUBEFLOW_TRAINER_SERVER_URL"].split("/")[2]
        assert os.environ["no_proxy"] == f"corp,{address}"
    """
    project.flow(flows.gang(body, size=1, top="os.environ['no_proxy'] = 'corp'"))
    project.run("run", env={"http_proxy": "http://proxy.invalid", "no_proxy": "shell"})
