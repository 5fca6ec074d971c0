"""`gangflow rerun` and `gangflow resume` for scripts, in the run's own folder and on "another machine"."""

import json
import shutil
import signal
import subprocess

from support.elsewhere import Elsewhere, paste
from support.project import TOOL

COUNTING = """
    import helper
    os.makedirs("out", exist_ok=True)
    count = len(os.listdir("out"))
    open(f"out/{count}", "w").close()
    result([helper.WORD, count, sys.argv[1:]])
    sys.exit(helper.WORD == "broken")
"""
WAITING = """
    import helper
    print("has", helper.WORD, flush=True)
    while helper.WORD != "last":
        time.sleep(0.05)
    open("out/model", "w").write(open("data.bin").read() + open("tracked.log").read() + os.environ["SEED"])
"""


def git(project, *words):
    subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@t", *words], cwd=project.folder, check=True)


def test_resume_runs_present_files_in_the_runs_folder_and_stored_ones_elsewhere(project, tmp_path):
    project.script(COUNTING)
    project.write("helper.py", "WORD = 'broken'")
    store = "--datastore-root", tmp_path / "it's a $tore"
    failed = project.launch(*store, "--output", "out", "--tag", "a", project.folder / "train.py", "a b").wait(1)
    project.write("helper.py", "WORD = 'mended'\n")  # at one size and second, Python would use its old bytecode
    (line,) = failed.wait_for("Resume: (.*)")

    other = Elsewhere(project)
    assert other.paste(line).wait(1).result == ["broken", 1, ["a b"]]
    assert sorted(path.name for path in other.copy("out").iterdir()) == ["0", "1"]
    assert "There is no train.py" in other.paste(f"{line} --here").wait(1).stderr
    assert paste(project, line).wait().result == ["mended", 1, ["a b"]]
    assert "broken" in paste(project, *failed.wait_for("Output: (.*)")).wait().stdout
    assert len(json.loads(project.tool("ps", "--all", "--tag", "a", "--json", *store).stdout)) == 3


def test_a_rerun_has_the_stored_code_and_overwrites_nothing(project, tmp_path):
    project.script("""
        import package
        for folder in sys.argv[1:3]:
            os.makedirs(folder, exist_ok=True)
            open(f"{folder}/model", "w").write(" ".join(sys.argv[3:]))
        result([package.WORD, [name for name in ("big", "input", "new.yaml") if os.path.exists(name)]])
    """)
    project.write("src/package.py", "WORD = 'old'")
    project.write("big", b"0" * (2 << 20))
    project.write("input/a", "a")
    folders = project.folder / "results", tmp_path / "scratch"
    env = {"PYTHONPATH": str(project.folder / "src")}
    project.launch("--include", "input", "--output", folders[1], "train.py", *folders, "one", env=env).wait()
    first = project.records("train")
    project.write("src/package.py", "WORD = 'new'")
    project.write("new.yaml", "")

    again = project.tool("rerun", first, "--", "new.yaml", env=env)
    assert again.result == ["old", ["input", "new.yaml"]]
    assert f"It lacks these of {project.folder}: big, results." in again.stderr
    assert [(folder / "model").read_text() for folder in folders] == ["one", "one"]
    copy = project.folder / f"gangflow-runs/train-{first.id}"
    assert [path.read_text() for path in copy.glob("**/model")] == ["one new.yaml"] * 2
    assert project.tool("rerun", first, "--include", "big").result == ["old", ["big", "input"]]

    other = Elsewhere(project)
    shutil.rmtree(project.folder / "input")
    assert "read input in place, and has not stored it" in other.tool("rerun", first, code=1).stderr
    assert not list(other.folder.glob("gangflow-runs/train*"))


def test_only_what_was_masked_is_asked_for_and_it_is_not_stored_then_either(project):
    project.script("open('seen', 'w').write(json.dumps([sys.argv[1:], os.environ['SEED'], os.environ['TOKEN']]))")
    token = "hf_" + "aB3" * 10
    options = "--env", "SEED=7", "--secret", "TOKEN"
    env = {"TOKEN": "hunter2", "DB_PASSWORD": "hunter-five"}
    project.launch(*options, "--node-check", "true hunter-five", "train.py", "--lr", 1, token, env=env).wait()
    first = project.records("train")
    other = Elsewhere(project)

    refused = other.tool("rerun", first, code=1, env={"SEED": "8"}).stderr
    assert "TOKEN  for --secret TOKEN" in refused
    assert "GANGFLOW_MASKED_1  for the token in argument 3" in refused
    assert "SEED" not in refused
    assert "gangflow rerun" not in refused  # which would lack the options and arguments that were given
    shown = other.type_into([TOOL, "rerun", str(first), "--env", "SEED=9"], ["hunter3", "hunter4", "hunter-six"])
    assert "hunter" not in shown
    assert json.loads(other.copy("seen").read_text()) == [["--lr", "1", "hunter4"], "9", "hunter3"]
    assert not [path for path in project.folder.glob(".gangflow/**/*.json") if b"hunter" in path.read_bytes()]

    project.launch(
        "--name", "bare", *options, "train.py", "x", env={"TOKEN": "t", "GANGFLOW_RECORD_ARGUMENTS": "0"}
    ).wait()
    project.tool("resume", "bare", env={"SEED": "1", "TOKEN": "t", "GANGFLOW_MASKED_ARGUMENTS": "'a b' c"})
    assert json.loads((project.folder / "seen").read_text())[0] == ["a b", "c"]


def test_each_local_attempt_records_its_code_and_a_rerun_has_the_last(project):
    project.script("""
        import helper
        result(helper.WORD)
        while helper.WORD == "first" and not os.path.exists("edited"):
            time.sleep(0.05)
        sys.exit(helper.WORD == "first")
    """)
    project.write("helper.py", "WORD = 'first'")
    run = project.launch("--retries", 1, "train.py")
    run.wait_for("RESULT")
    assert "is still driven by" in Elsewhere(project).tool("resume", "train", code=1).stderr
    project.write("helper.py", "WORD = 'second'")
    project.write("edited", "")
    assert run.wait().results == ["first", "second"]
    _, first, second = project.tool("code", "train").stdout.splitlines()
    assert first.split()[2] != second.split()[2]
    assert second.endswith("  changed helper.py")
    project.write("helper.py", "WORD = 'third'")
    assert project.tool("rerun", "train").result == "second"


def test_a_lost_run_is_taken_over_and_updated_from_another_machine(project, on):
    project.script(WAITING, "job/train.py")
    project.write("job/helper.py", "WORD = 'first'")
    project.write(".gitignore", "*.log\n*.bin\n.gangflow\n")
    project.write("tracked.log", "tracked ")
    project.write("data.bin", "included ")
    git(project, "init", "--quiet")
    git(project, "add", "--force", "job", ".gitignore", "tracked.log")
    git(project, "commit", "--quiet", "--message", "first")
    options = "--with", on, "--output", "out", "--include", "data.bin", "--env", "SEED=7"
    run = project.launch(*options, project.folder / "job/train.py")
    run.wait_for("has first")
    first = project.records("train")
    project.write("job/helper.py", "WORD = 'second'")
    project.tool("update", "train")
    run.wait_for("has second")
    run.signal(signal.SIGKILL)
    run.wait(-signal.SIGKILL)

    other = Elsewhere(project)
    for name in ("job", ".git"):
        shutil.rmtree(project.folder / name)
    resumed = other.command(TOOL, "resume", "train", env={"SEED": "7"})
    resumed.wait_for(f"Run {first} goes on where its launcher was lost")
    if on != "kubernetes":
        resumed.wait_for("has second")
    other.copy("job/helper.py").write_text("WORD = 'last'")
    assert f"cd {other.copy('')} && gangflow update" in other.tool("update", "train", code=1).stderr
    updated = other.paste(f"cd {other.copy('')} && gangflow update train").wait()
    assert f"Update 2 of run {first}: changed job/helper.py.\n" in updated.stdout
    resumed.wait()
    assert other.copy("out/model").read_text() == "included tracked 7"
    assert len(first.verdicts("train")) == (3 if on == "kubernetes" else 4)

    assert "as update 2 left it" in other.tool("rerun", "train", env={"SEED": "8"}).stderr
    assert (other.folder / f"gangflow-runs/train-{first.id}-2/out/model").read_text() == "included tracked 8"
    commit = project.records("train").run()["launch"]["commit"]
    assert commit == {**first.run()["launch"]["commit"], "is_dirty": True}
