"""`gangflow run SCRIPT`: what the script is given, and what comes back."""

import json
import os
import signal
import sys

import pytest
import yaml

from support.project import eventually

SHOW = "result({name: os.environ.get(name) for name in sys.argv[1:]})"


def test_every_rank_knows_its_place_and_a_nodes_ranks_share_their_machine(project, on):
    project.script(SHOW)
    names = ["RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GANGFLOW_POD_IP"]
    run = project.launch("--with", on, "--nodes", 2, "--nproc-per-node", 2, "train.py", *names).wait()
    seen = sorted(list(variables.values()) for variables in run.results)
    assert ["".join(row[:5]) for row in seen] == ["00042", "11042", "20142", "31142"]
    assert [row[5] == seen[0][5] for row in seen] == [True, True, on != "kubernetes", on != "kubernetes"]
    assert '[train rank 3] RESULT {"RANK": "3"' in project.tool("logs", "train", "--rank", 3).stdout


def test_the_scripts_folder_travels_and_its_arguments_stay_text(project, on):
    project.script(
        "import helper; result([helper.X, open(sys.argv[1]).read(), *sys.argv[2:], os.environ['A']])", "a/t.py"
    )
    project.write("a/helper.py", "X = 1")
    project.write("a/conf/model.yaml", "depth: 3")
    odd = "$(HOME) $HOME '; \"é"
    run = project.launch("--with", on, "--env", f"A={odd}=", "a/t.py", "a/conf/model.yaml", "--nodes", odd)
    assert run.wait().result == [1, "depth: 3", "--nodes", odd, f"{odd}="]


def test_a_module_a_command_and_a_program_of_the_users(project, on):
    project.script("result(sys.argv[1:])", "pkg/main.py")
    project.write("go.sh", '#!/bin/sh\necho "RESULT [$RANK]"\n').chmod(0o755)
    assert project.launch("--with", on, "-m", "pkg.main", "--retries").wait().result == ["--retries"]
    assert project.launch("--with", on, "--", "sh", "-c", "./go.sh").wait().result == [0]
    assert project.launch("--with", on, "./go.sh").wait().result == [0]


def test_credentials_and_earlier_output_stay_at_home(project, cluster):
    project.script("result(sorted(os.path.join(d, f) for d, _, files in os.walk('.') for f in files))")
    for name in (".env", "out/old.pt", "data/big.bin", "notes.txt"):
        project.write(name, "x")
    project.write(".gitignore", "data/")
    assert project.launch("--with", "kubernetes", "--output", "out", "train.py").wait().result == [
        "./.gitignore",
        "./notes.txt",
        "./train.py",
    ]


@pytest.mark.parametrize("ending", [0, 3])
def test_output_comes_back_from_every_node_even_after_a_failure(project, cluster, ending):
    project.script(f"""
        node = os.environ["GROUP_RANK"]
        assert os.path.samefile("out", os.environ["GANGFLOW_OUTPUT_DIR"])
        os.makedirs("out/deep", exist_ok=True)
        time.sleep(int(os.environ["LOCAL_RANK"]))  # the last to write is not the one that sends the files
        for name, text in (("same", "x"), ("differs", node), ("deep/" + os.environ["RANK"], "y" * 2000)):
            open("out/" + name, "w").write(text)
        time.sleep(3 * (os.environ["RANK"] == "1"))
        sys.exit({ending} * (os.environ["RANK"] == "1"))
    """)
    project.launch("--with", "kubernetes", "--nodes", 2, "--nproc-per-node", 2, "--output", "out", "train.py").wait(
        ending
    )
    out = project.folder / "out"
    found = {str(path.relative_to(out)): path.read_text()[0] for path in out.rglob("*") if path.is_file()}
    assert found == {"same": "x", "differs": "0", "node-1/differs": "1", **{f"deep/{n}": "y" for n in range(4)}}


def test_output_to_the_working_folder_holds_every_attempts_files_and_spares_the_code(project, cluster):
    project.script("""
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        open(f"model-{attempt}", "w").close()
        sys.exit(attempt == "0")
    """)
    run = project.launch("--with", "kubernetes", "--retries", 1, "--output", ".", "train.py")
    run.wait_for("starts")
    edited = project.write("train.py", "edited")
    run.wait()
    assert (edited.read_text(), len(list(project.folder.glob("model-*")))) == ("edited", 2)


def test_a_secret_reaches_the_script_and_no_log_record_or_pod_spec(project, on, request):
    project.script("""
        print("the key is", os.environ["API_KEY"], "and backwards", os.environ["API_KEY"][::-1])
        while not os.path.exists("go"):
            time.sleep(0.02)
        raise ValueError(os.environ["API_KEY"])
    """)
    project.env["API_KEY"] = key = "k3y-" + os.urandom(6).hex()
    arguments = "--with", on, "--secret", "API_KEY", "train.py"
    assert key not in project.launch("--dry-run", "--env", f"URL=db:{key}", *arguments, "--token", key).wait().text
    run = project.launch(*arguments)
    run.wait_for(rf"the key is \*\*\* and backwards {key[::-1]}")
    if on == "kubernetes":
        cluster = request.getfixturevalue("cluster")
        assert key not in json.dumps(cluster.get("jobs,pods,configmaps"))
        assert cluster.get("secrets")[0]["metadata"]["ownerReferences"][0]["kind"] == "Job"
    project.tool("exec", "train", "--", "touch", "go")
    assert "ValueError: ***" in run.wait(1).stderr and key not in run.text
    assert not [path for path in project.folder.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]
    if on == "kubernetes":
        eventually(lambda: not cluster.get("secrets"))


@pytest.mark.parametrize(
    ("fault", "code", "kind", "words"),
    [
        ("raise KeyError('lr')", 1, "exception", "Cause: KeyError: 'lr'"),
        ("sys.exit(7)", 7, "exit_code", "exited with code 7\n"),
        ("import ctypes; ctypes.string_at(0)", 139, "signal", "ctypes.string_at(0)"),
    ],
)
def test_the_exit_code_and_the_report_are_those_of_the_first_rank_to_fail(project, on, fault, code, kind, words):
    project.script(f"if os.environ['RANK'] == '3':\n    {fault}\ntime.sleep(600)")
    run = project.launch("--with", on, "--nodes", 2, "--nproc-per-node", 2, "train.py").wait(code)
    assert "First to fail: rank 3 of 4" in run.stderr and "Then: ranks 0-2 stopped by gangflow." in run.stderr
    assert words in run.stderr.partition("First to fail")[2]
    assert project.why()["cause"]["kind"] == kind
    assert not project.processes()


def test_a_timeout_shows_who_never_arrived_even_behind_a_shell(project, on):
    project.script("""
        if os.environ["RANK"] == "1":
            time.sleep(600)  # astray
        time.sleep(601)
    """)
    run = project.launch(
        "--with", on, "--nodes", 3, "--timeout", "8s", "--", "sh", "-c", "python3 train.py; true"
    ).wait(1)
    assert "First to fail: rank 1 of 3" in run.stderr and "# astray" in run.stderr and "Raise --timeout" in run.stderr


def test_the_images_own_sitecustomize_still_runs(project):
    project.write("site/sitecustomize.py", "import builtins; builtins.MARK = 1")
    project.script("result([MARK, [path for path in sys.path if 'hook' in path]])")
    assert project.launch("--env", f"PYTHONPATH={project.folder}/site", "train.py").wait().result == [1, []]


def test_servers_are_stopped_when_the_chief_ends_and_one_that_fails_fails_the_job(project, on):
    project.script("""
        task = json.loads(os.environ["TF_CONFIG"])["task"]
        if task["type"] == "ps" and task["index"] == 1 and sys.argv[1:]:
            sys.exit(5)
        time.sleep(600 * (task["type"] != "chief" or len(sys.argv[1:])))
    """)
    arguments = "--with", on, "--framework", "TensorFlow", "--role", "chief=1", "--role", "PS=2", "train.py"
    project.launch(*arguments).wait()
    assert "First to fail: rank 3 of 4 (ps 1, node" in project.launch(*arguments, "fail").wait(5).stderr


def test_each_role_has_its_own_resources(project):
    project.script("")
    roles = "--role", "ps=2:cpu=8,memory=1Gi", "--role", 'worker=4:gpu=1,node_selector={"pool":"gpu"}'
    shared = "--with", "kubernetes:image=tf", "--with", "resources:memory=8000"
    printed = project.launch("--dry-run", "--framework", "tensorflow", *roles, *shared, "train.py").wait().stdout
    workers, servers = (item["spec"] for item in yaml.safe_load_all(printed) if item["kind"] == "Job")
    assert (workers["completions"], servers["completions"]) == (4, 2)
    assert workers["template"]["spec"]["nodeSelector"] == {"pool": "gpu"}
    gpus, memory = (job["template"]["spec"]["containers"][0]["resources"] for job in (workers, servers))
    assert (gpus["limits"], gpus["requests"]["memory"]) == ({"nvidia.com/gpu": "1"}, "8000M")
    assert ("limits" in memory, memory["requests"]["cpu"], memory["requests"]["memory"]) == (False, "8", "1Gi")


def test_a_local_nodes_ranks_see_that_nodes_gpus(project):
    project.script(SHOW)
    arguments = "--with", "resources:gpu=2", "--nodes", 2, "--nproc-per-node", 2, "train.py", "CUDA_VISIBLE_DEVICES"
    run = project.launch(*arguments, env={"CUDA_VISIBLE_DEVICES": "0,1,2,3"}).wait()
    assert sorted(seen["CUDA_VISIBLE_DEVICES"] for seen in run.results) == ["0,1", "0,1", "2,3", "2,3"]


@pytest.mark.parametrize("nproc", [2, "gpu"])
def test_local_nodes_that_ask_for_no_gpus_divide_the_users(project, nproc):
    project.script(SHOW)
    arguments = "--nodes", 2, "--nproc-per-node", nproc, "train.py", "CUDA_VISIBLE_DEVICES"
    run = project.launch(*arguments, env={"CUDA_VISIBLE_DEVICES": "7,5,3,1"}).wait()
    assert sorted(seen["CUDA_VISIBLE_DEVICES"] for seen in run.results) == ["3,1", "3,1", "7,5", "7,5"]


def test_another_package_adds_a_framework_that_the_image_need_not_have(project, on):
    project.write(
        "../plugins/acme.py", "ROLES = ('boss', 'worker')\ndef environment(m): return {'ACME': f'{m.role} {m.size}'}"
    )
    project.write("../plugins/acme-1.dist-info/METADATA", "Name: acme\nVersion: 1")
    project.write("../plugins/acme-1.dist-info/entry_points.txt", "[gangflow.frameworks]\nacme = acme")
    project.script("result(os.environ['ACME'])")
    env = {"PYTHONPATH": str(project.folder.parent / "plugins")}
    run = project.launch("--with", on, "--framework", "acme", "--role", "boss=1", "train.py", env=env)
    assert sorted(run.wait().results) == ["boss 2", "worker 2"]


def test_ctrl_c_gives_the_script_its_grace_and_leaves_nothing(project, on):
    project.script("signal.signal(15, lambda *_: sys.exit(print('saving')))\nprint('up')\ntime.sleep(600)")
    run = project.launch("--with", on, "--nproc-per-node", 2, "train.py")
    run.wait_for(r"\] up", count=2)
    assert project.tool("stacks", "train").stdout.count("time.sleep(600)") == 1  # both ranks have the same
    assert project.tool("exec", "train", "--rank", 1, "--", "printenv", "LOCAL_RANK").stdout == "1\n"
    run.signal(signal.SIGINT)
    assert run.wait(130).stdout.count("saving") == 2
    assert not project.processes()


def test_a_command_that_the_image_lacks(project, cluster):
    assert "deepspeed: No such file" in project.launch("--with", "kubernetes", "--", "deepspeed").wait(127).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("absent.py", "There is no script absent.py"),
        ("-- absent", "There is no command absent"),
        ("--nodes 0 train.py", "--nodes: got '0'"),
        ("--nodes 20000 train.py", "a gang has at most 10000"),
        ("--framework tensorflwo train.py", "Did you mean 'tensorflow'?"),
        ("--role ps=1 train.py", "torch has no role 'ps'"),
        ("--role ps train.py", "as in ps=2"),
        ("--framework mxnet --role scheduler=2 train.py", "takes one scheduler"),
        ("--framework tensorflow --role ps=1 --role worker=0 train.py", "could never end"),
        ("--nodes 2 --role worker=2 train.py", "Keep one"),
        ("--role worker=2:gpus=1 train.py", "Did you mean 'gpu'?"),
        ("--timeout soon train.py", "--timeout: got"),
        ("--secret ABSENT train.py", "is not set here"),
        ("--env ABSENT train.py", "is not set here"),
        ("--with retry train.py", "See --retries"),
        ("--with kubernetes:imag=x train.py", "Did you mean 'image'?"),
        ("--output train.py train.py", "is a file"),
        ("--replace train.py", "--replace is for a manifest"),
        ("job.yaml --nodes 2", "--nodes is for a script"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(project, arguments, words):
    project.script("")
    assert words in project.launch(*arguments.split()).wait(1).stderr
    assert not (project.folder / ".gangflow").exists()


@pytest.mark.parametrize("content", [b"#!/bin/sh\r\ntrue\r\n", b"\xef\xbb\xbf#!/bin/sh\ntrue\n"])
def test_a_shell_script_from_windows_is_refused_with_the_cause(project, content):
    project.write("go.sh", content).chmod(0o755)
    assert "go.sh has a BOM or CRLF line ends" in project.launch("./go.sh").wait(1).stderr


def test_a_secrets_value_that_is_typed_by_mistake_is_not_repeated(project):
    project.script("")
    assert "hunter2" not in project.launch("--secret", "KEY=hunter2", "train.py").wait(1).text


def test_from_python(project, on):
    project.script("print('hello', os.environ['RANK']); time.sleep(600 * len(sys.argv[1:])); sys.exit(4)")
    source = f"""
        from gangflow import GangflowError, Script, submit

        script = Script(["train.py"], nodes=2, kubernetes={ {} if on == "kubernetes" else None })
        failing = submit(script._replace(nodes=1, retries=1))
        kinds = [event["kind"] for event in failing.events() if event["kind"] not in ("notice", "waiting")]
        outcome = failing.wait()
        result([kinds, outcome.state, outcome.exit_code, outcome.report["attempts"]])

        with submit(script._replace(command=["train.py", "sleep"])) as running:
            outputs = (event for event in running.events() if event["kind"] == "output")
            result(sorted(next(outputs)["lines"][0][2] for _ in range(2)))
            try:
                running.wait(timeout=0.01)
            except TimeoutError:
                result([running.run.partition("/")[0], running.stop().state])
        try:
            submit(Script(["train.py"], framework="none"))
        except GangflowError as error:
            result(str(error)[:29])
    """
    project.script(source, "driver.py")
    assert project.command(sys.executable, "driver.py").wait().results == [
        [["started", "output", "restarting", "started", "output"], "failed", 4, 2],
        ["hello 0", "hello 1"],
        ["train", "stopped"],
        "There is no framework 'none'.",
    ]
    assert not project.processes()
