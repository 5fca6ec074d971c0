"""`--hold` and `gangflow update` for a run that has a driver and a bucket."""

from support.project import TOOL

from .test_detach import grant


def test_a_detached_run_is_held_and_gets_a_file_that_was_left_out(project, space):
    grant(space)
    project.script("result([open('vocab.txt').read(), os.environ['METAFLOW_KUBERNETES_POD_ID']])")
    project.write(".gitignore", "vocab.txt")
    project.write("vocab.txt", "words")
    run = project.tool("run", "--detach", "--hold", "10m", "train.py").stdout.strip()
    attached = project.command(TOOL, "attach", run)
    attached.wait_for("FileNotFoundError.*It is held until")
    uids = [pod["metadata"]["uid"] for pod in space.running_pods()]
    assert "changed included files" in project.tool("update", run, "--include", "vocab.txt").stdout
    words, uid = attached.wait().result
    assert words == "words"
    assert uid in uids
