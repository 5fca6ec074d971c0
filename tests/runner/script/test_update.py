"""`--hold` and `gangflow update`, as a user gives them."""

import json
import re
import shlex
import signal

from support import flows
from support.project import TOOL, eventually

# It saves a count of its attempts when it is stopped or fails, and says what it sees.
TRAIN = """
import helper

state = os.path.join(sys.argv[1], f"state-{os.environ['RANK']}")
count = int(open(state).read()) if os.path.exists(state) else 0


def save(*_):
    time.sleep(0.2)
    with open(state, "w") as file:
        file.write(str(count + 1))
    sys.exit(7)


signal.signal(signal.SIGTERM, save)
names = sorted(name for name in os.listdir() if name.endswith((".py", ".pem")))
print(f"rank {os.environ['RANK']} has {helper.WORD} after {count} with", *names)
if helper.WORD == "bug":
    save()
if helper.WORD != "end":
    time.sleep(600)
"""
KEY = "-----BEGIN PRIVATE KEY-----\n" + "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj\n" * 3


def write(project, word):
    project.write("helper.py", f"WORD = {word!r}\n")


def refusal(project, *arguments):
    return project.tool("update", "train", *arguments, code=1).stderr


def test_a_held_script_is_looked_into_refuses_bad_updates_and_goes_on_with_a_good_one(project):
    project.script(TRAIN)
    write(project, "bug")
    store = ("--datastore-root", project.home / "a store")
    run = project.launch("--hold", "10m", "--retries", 2, "--output", "out", *store, "train.py", "out")
    run.wait_for("Attempt 3 failed: exit code: its process exited with code 7. It is held until")
    (line,) = run.wait_for("Send your edits: +gangflow (.*)")
    update = shlex.split(line)
    listed = project.tool("ps", *store).stdout
    assert re.search(rf"train/{run.run_id} +held ", listed)
    assert line in listed
    assert project.tool("exec", "train", *store, "--", "printenv", "RANK").stdout == "0\n"

    assert "No file of run" in project.tool(*update, code=1).stderr
    project.write("helper.py", b"\xef\xbb\xbf\r\nWORD = (\r\n")
    assert "helper.py, line 2: '(' was never closed" in project.tool(*update, code=1).stderr
    write(project, "end")
    elsewhere = project.command("sh", "-c", 'cd && exec "$@"', "sh", TOOL, *update).wait(1)
    assert f"was started in {project.folder}. Edit its files there, then: cd {project.folder} && " in elsewhere.stderr

    assert "changed helper.py.\nAttempt 4 has begun" in project.tool(*update).stdout
    assert "rank 0 has end after 3" in run.wait().stdout
    assert "has ended (succeeded)" in project.tool(*update, code=1).stderr


def test_a_running_local_script_needs_no_hold_and_keeps_what_it_saves_when_stopped(project):
    project.script(TRAIN)
    write(project, "one")
    run = project.launch("--output", "out", "train.py", "out")
    run.wait_for("has one")
    with open(project.folder / "snapshot.pt", "wb") as file:
        file.truncate(300 << 20)
    write(project, "one")
    assert "No file of run" in refusal(project)
    write(project, "end")
    assert ": changed helper.py.\n" in project.tool("update", "train").stdout
    assert "rank 0 has end after 1" in run.wait().stdout
    assert "Attempt 1 was stopped for the update" in run.stderr
    project.tool("code", "train", "--attempt", 1, project.home / "first")
    assert (project.home / "first/helper.py").read_text() == "WORD = 'one'\n"


def test_changed_packages_are_refused(project):
    project.script("print('up'); time.sleep(600)")
    project.write("requirements.txt", "--no-index\n")
    project.launch("--requirements", "requirements.txt", "train.py").wait_for(r"\] up")
    project.write("requirements.txt", "--no-index\nsix\n")
    assert "The packages of requirements.txt have changed" in refusal(project)


def test_ctrl_c_ends_a_flows_hold_with_its_true_cause(project):
    project.flow(flows.gang("assert rank == 0, 'no data'", size=2))
    run = project.start("run", "--hold", "10m")
    (place,) = run.wait_for(r"gangflow exec -it (F/\d+ --task train --rank 1) -- bash")
    assert project.tool("exec", *place.split(), "--", "printenv", "RANK").stdout == "1\n"
    assert "Only a script's run takes an update" in project.tool("update", "F", code=1).stderr
    run.signal(signal.SIGINT)
    assert "Cause: AssertionError: no data" in run.wait(1).stderr


def test_pods_are_mended_in_place_and_a_new_leader_gets_the_new_code(project, cluster):
    def uids():
        return {pod["metadata"]["uid"] for pod in cluster.running_pods()}

    project.script(TRAIN)
    write(project, "one")
    project.write("old.py", "")
    run = project.launch("--nodes", 2, "--hold", "10m", "--output", ".", "--with", "kubernetes", "train.py", ".")
    run.wait_for("has one after 0 with helper.py old.py train.py", count=2)
    first = uids()

    write(project, "two")
    (project.folder / "old.py").rename(project.folder / "new.py")
    project.write("key.pem", KEY)
    sent = project.tool("update", "train")
    assert "changed helper.py; added new.py; deleted old.py." in sent.stdout
    assert "Left out as keys or credentials: key.pem." in sent.stderr
    run.wait_for("has two after 1 with helper.py new.py train.py\n", count=2)
    eventually((project.folder / "state-1").exists)
    assert "No file of run" in refusal(project)
    assert uids() == first

    cluster.kubectl("delete", "pod", cluster.pod(0), "--wait=false")
    run.wait_for("has two after 2 with helper.py new.py train.py\n", count=2)
    write(project, "bug")
    assert "changed helper.py." in project.tool("update", "train").stdout
    run.wait_for("It is held until")
    assert project.tool("exec", "train", "--rank", 1, "--", "cat", "helper.py").stdout == "WORD = 'bug'\n"
    assert "its hold" in project.tool("stop", "train").stdout
    run.wait(7)
    assert [row["path"] for row in json.loads(project.tool("ls", "train", "--json").stdout)] == ["state-0", "state-1"]

    listed = project.tool("code", "train").stdout
    assert [line.split()[1] for line in listed.splitlines()] == ["UPDATE", "-", "1", "1", "2"]
    project.tool("code", "train", "--attempt", 3, project.home / "third")
    assert (project.home / "third/helper.py").read_text() == "WORD = 'two'\n"
