"""`run --sweep --detach`, on the cluster and with S3."""

import json

from support.project import TOOL

from .test_detach import drivers, grant

TRAIN = """
os.makedirs("out", exist_ok=True)
open("out/saved", "w").write(sys.argv[1])
result(sys.argv[1])
while sys.argv[1] != "c" and not os.path.exists("/tmp/go"):
    time.sleep(0.1)
"""


def test_one_driver_runs_a_sweep_and_outlasts_its_own_loss_and_a_stopped_combination(project, space):
    grant(space)
    project.script(TRAIN)
    options = ["--detach", "--sweep", "x=a,b,c", "--max-workers", "2", "--output", "out"]
    sweep = project.launch(*options, "train.py", "{x}").wait().stdout.strip()
    (project.folder / "train.py").unlink()
    attached = project.command(TOOL, "attach", sweep, "--output", "back")
    attached.wait_for("RESULT", count=2)

    def combinations():
        return json.loads(project.tool("metrics", sweep, "--json").stdout)["combinations"]

    a, b, c = combinations()
    assert [each["state"] for each in (a, b, c)] == ["running", "running", "waiting"]
    (driver,) = drivers(space)
    space.kubectl("delete", "pod", driver, "--wait=false")
    project.tool("stop", a["run"])
    attached.wait_for(r"\[x=c\] Run \S+ succeeded")
    project.tool("exec", b["run"], "--", "touch", "/tmp/go", code=None)
    assert sorted(attached.wait(130).results) == ["a", "b", "c"]
    assert [each["state"] for each in combinations()] == ["stopped", "succeeded", "succeeded"]
    assert [(project.folder / f"back/x={x}/saved").read_text() for x in "bc"] == ["b", "c"]
