"""The disruption budget and goodput, in real runs."""

import pytest

from gangflow.cli.web.pages import Pages
from gangflow.cli.web.responses import Request
from support import flows


def test_a_script_that_keeps_stalling_is_given_up_whatever_its_starts_write(project):
    project.script("""
        folder = os.environ["GANGFLOW_CHECKPOINT_DIR"]
        for name, mode in [("run_info.json", "w"), ("config.yaml", "w"), ("history.txt", "a"), ("train.log", "a")]:
            with open(f"{folder}/{name}", mode) as file:
                print(time.time(), file=file)
        with open(f"{folder}/model.pt", "w") as file:
            file.write("the same each time")
        time.sleep(600)
    """)
    run = project.tool("run", "train.py", code=1, env={"GANGFLOW_STALL_TIMEOUT": "2"})
    assert "after 3 attempts" in run.stderr and "3 attempts in a row have stalled at the same place" in run.stderr
    assert "no longer pays for it" in run.stderr and "raise --stall-timeout" in run.stderr


def test_a_scripts_checkpoints_refill_the_budget_in_pods_and_on_a_claim(project, own_cluster, tmp_path):
    project.script("""
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if attempt in (1, 2):
            folder = "saves" if attempt == 1 else "/shared"
            with open(f"{folder}/state", "w") as file:
                file.write(str(attempt))
        time.sleep(600 if attempt < 3 else 0)
    """)
    own_cluster.add_claim("shared", tmp_path / "volume")
    on = 'kubernetes:persistent_volume_claims={"shared": "/shared"}'
    env = {"GANGFLOW_STALL_TIMEOUT": "2", "GANGFLOW_DISRUPTIONS": "1"}
    project.tool("run", "--output", "saves", "--checkpoint-dir", "/shared", "--with", on, "train.py", env=env)
    assert [fault["kind"] for fault in project.why()["goodput"]["faults"]] == ["stalled"] * 3


def test_a_single_save_of_a_small_file_is_not_redone_if_a_later_attempt_saves_it_often(project):
    project.script("""
        import glob

        is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        time.sleep(2 * is_first)
        for _ in range(1 if is_first else 3):
            cuts = set(glob.glob(".gangflow/flows/*/*/files/cuts/*"))
            with open("out/model.pkl", "wb") as file:
                file.write(os.urandom(20))
            while set(glob.glob(".gangflow/flows/*/*/files/cuts/*")) <= cuts:
                time.sleep(0.1)
        sys.exit(is_first)
    """)
    project.launch("--output", "out", "--max-restarts", "1", "train.py").wait()
    found = project.why()["goodput"]
    first = project.records("train").verdicts("train")[0]["timing"]
    ((saved,),) = first["small_files"].values()
    assert not first["saves"] and saved > 1.5 and found["seconds"]["unknown"] == 0
    assert found["faults"][0]["redoing"] == pytest.approx(first["worked"] - saved, abs=0.01)


def test_a_flows_checkpoints_refill_the_budget_and_its_goodput_is_shown(project):
    body = """
        current.checkpoint.save(metadata={"attempt": attempt})
        assert attempt < 2
        time.sleep(600)
    """
    project.flow(flows.single(body, "timeout(stall_timeout=1)", "retry(times=0, disruptions=1)", "catch"))
    run = project.run("run")
    assert run.stderr.count("Goodput of") == 1 and "attempt 2, stalled" in run.stderr
    found = project.why()["goodput"]
    assert list(found["steps"]) == ["end", "start"] and [fault["attempt"] for fault in found["faults"]] == [0, 1, 2]
    assert found["seconds"].pop("whole") == pytest.approx(sum(found["seconds"].values()))
    assert all(fault["noticing"] >= 1 for fault in found["faults"][:2])
    pages = Pages(project.records().store)
    for page in (pages.run(Request("/"), "F", run.run_id), pages.task(Request("/"), "F", run.run_id, "start")):
        assert f">{found['steps']['start']['share']:.0%}<" in page and "start, attempt 2</a> stalled" in page


def test_a_run_with_no_fault_has_its_goodput_only_on_request(project):
    project.flow(flows.single("pass"))
    assert "Goodput" not in project.run("run").stderr
    found = project.why()["goodput"]
    assert found["faults"] == [] and 0 <= found["share"] == found["share_at_most"] < 1
