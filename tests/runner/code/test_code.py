"""What imports and opens on the launcher's machine does so in pods."""

import hashlib
import os
import subprocess

import pytest
import yaml
from uv import find_uv_bin

from gangflow.gang.envs.pypi import _settings_of_pip
from support.flows import single
from support.repositories import commit, environment

PODS = "--with", "kubernetes"
BACKENDS = {
    "setuptools": ("setuptools", "setuptools.build_meta", "src", ""),
    "finder": ("setuptools", "setuptools.build_meta", "code", '[tool.setuptools]\npackage-dir = {NAME = "code/NAME"}'),
    "hatch": ("hatchling", "hatchling.build", "src", ""),
    "exact": ("hatchling", "hatchling.build", "src", "[tool.hatch.build]\ndev-mode-exact = true"),
    "uv": ("uv_build", "uv_build", "src", ""),
}


def write_project(project, name, kind, folder):
    requires, backend, source, more = BACKENDS[kind]
    project.write(
        f"{folder}/pyproject.toml",
        f'[build-system]\nrequires = ["{requires}"]\nbuild-backend = "{backend}"\n'
        f'[project]\nname = "{name}"\nversion = "1.2"\nscripts = {{{name}-train = "{name}.cli:main"}}\n'
        + more.replace("NAME", name),
    )
    project.write(f"{folder}/{source}/{name}/__init__.py", "")
    project.write(f"{folder}/{source}/{name}/cli.py", "def main():\n    print('RESULT', '\"' + __file__ + '\"')")


def install(python, *arguments):
    command = [find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--python", python, *arguments]
    subprocess.run(command, check=True, env=_settings_of_pip() | os.environ)


def test_the_repository_is_sent_and_the_working_folder_is_the_same_place(project, cluster):
    source = """
        result([os.getcwd(), open("../conf/a.yaml").read(), open(sys.argv[1]).read(), sorted(os.listdir(".."))])
        while sys.argv[2:] and not os.path.exists("go"):
            time.sleep(0.05)
    """
    project.script(source, "src/train.py")
    for name in ("conf/a.yaml", ".project-root", "id_rsa"):
        project.write(name, name)
    top = project.folder
    commit(top)
    (top / "work").mkdir()
    project.folder = top / "work"
    expected = [
        "/gangflow/work/code/work",
        "conf/a.yaml",
        "conf/a.yaml",
        [".git", ".project-root", "conf", "src", "work"],
    ]
    run = project.launch(*PODS, top / "src/train.py", top / "conf/a.yaml", "wait")
    run.wait_for("RESULT")
    project.tool("exec", "train", "--", "touch", "go")
    assert run.wait().result == expected
    assert "Sent the repository project/: 3 files, " in run.stderr
    assert "Left out as keys or credentials: ../id_rsa." in run.stderr
    code = project.records("train").run()["code"]
    assert project.launch(*PODS, "--", "python3", "../src/train.py", "../conf/a.yaml").wait().result == expected
    assert project.records("train").run()["code"] == code


@pytest.fixture
def python(project):
    """Of an environment with editable installs of every kind. Ask for it before `cluster`, which reaches no index."""
    for kind in BACKENDS:
        write_project(project, f"by_{kind}", kind, kind)
    write_project(project, "by_strict", "setuptools", "strict")
    project.write(".gitignore", "build/\n*.egg-info\ndata")
    python, _ = environment(project.folder / ".venv")
    install(python, *(f"--editable={project.folder / kind}" for kind in BACKENDS))
    install(python, f"--editable={project.folder}/strict", "--config-setting=editable_mode=strict")
    return python


def test_editable_installs_of_every_kind_and_pythonpath(project, python, cluster):
    names = [f"by_{kind}" for kind in (*BACKENDS, "strict")]
    project.write("setuptools/src/queue.py", "raise SystemExit('it hides the standard library')")
    project.write("tools/helper.py", "")
    project.script("""
        import importlib.metadata, queue, helper
        for name in sys.argv[1:]:
            subprocess.run([name + "-train"], check=True)
            subprocess.run([sys.executable, "-m", name + ".cli"], check=True, cwd="/")
        result([helper.__file__, *map(importlib.metadata.version, sys.argv[1:])])
    """)
    commit(project.folder)
    run = project.command(python, "-m", "gangflow", "run", *PODS, "train.py", *names, env={"PYTHONPATH": "tools"})
    *files, last = run.wait().results
    assert last == ["/gangflow/work/code/tools/helper.py", *["1.2"] * 6]
    assert files == [
        f"/gangflow/work/code/{it[3:]}/{'code' if it == 'by_finder' else 'src'}/{it}/cli.py" for it in names
    ]
    # gangflow itself is not in that environment now, as after `pipx install`.
    assert project.launch(*PODS, ".venv/bin/by_finder-train").wait().result == files[1]


def test_a_flow_imports_and_opens_the_same_in_warm_pods(project, python, cluster):
    body = """
        import gangflow
        subprocess.run(["by_finder-train"], check=True)
        result([open("conf.yaml").read(), open("data/a").read(), gangflow.__file__, os.environ["GANGFLOW_POD_IP"]])
    """
    project.flow(single(body, "kubernetes", top="import by_hatch.cli"), "flows/flow.py")
    commit(project.folder)
    seen = []
    for text in ("1", "2"):
        project.write("conf.yaml", text)
        project.write("data/a", text)
        run = project.command(python, "flows/flow.py", "--include", "data", "run", "--keep-warm", "60s")
        file, (*read, ours, address) = run.wait().results
        assert (file, read) == ("/gangflow/work/code/finder/code/by_finder/cli.py", [text, text])
        assert ours.startswith("/gangflow/work/gangflow.zip/")
        seen.append(address)
    assert seen[0] == seen[1]


def test_included_files_are_real_and_a_restart_leaves_them_as_they_are(project, cluster):
    project.script("""
        import hashlib
        paths = "data/large", "data/small", "../outside/a", sys.argv[1], os.path.expanduser("~/.netrc")
        result([hashlib.md5(open(path, "rb").read()).hexdigest() for path in paths] + os.listdir("data/empty"))
        open("data/small", "w").write("")
        sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """)
    large = os.urandom(1 << 20) * 35
    project.write("data/large", large)
    for name in ("data/small", "../outside/a", "../home/.netrc"):
        project.write(name, "x")
    (project.folder / "data/empty").mkdir()
    project.write(".gitignore", "data")
    commit(project.folder)
    include = "--include", "data", "--include", "../outside", "--include", "~/.netrc"
    spec = 'kubernetes:security_context={"runAsUser":4242}'
    run = project.launch("--with", spec, "--retries", 1, *include, "train.py", project.folder.parent / "outside/a")
    whole, x, empty = (hashlib.md5(data).hexdigest() for data in (large, b"x", b""))
    assert run.wait().results == [[whole, x, x, x, x], [whole, empty, x, x, x]]
    assert "and by --include 5 files, 37 MB." in run.stderr
    assert project.records("train").run()["code"]["size"] < 5000


def test_a_volume_below_the_code_is_left_alone(project, own_cluster, tmp_path):
    volume = tmp_path / "volume"
    volume.mkdir()
    (volume / "best.pt").write_text("newer")
    own_cluster.add_claim("out", volume)
    project.write("out/best.pt", "older")
    project.script("result(open('out/best.pt').read())")
    commit(project.folder)
    spec = 'kubernetes:persistent_volume_claims={"out":"/gangflow/work/code/out"}'
    assert project.launch("--with", spec, "train.py").wait().result == "newer"


def test_a_dry_run_lists_the_files_beside_its_manifests(project):
    for name in ("train.py", "notes.txt", "data/a.bin", ".env", "docs/a.md"):
        project.write(name, "12345")
    project.write(".gitignore", "data\n.gitignore")
    commit(project.folder)
    run = project.launch("--dry-run", *PODS, "--include", "data", "--exclude", "docs", "train.py").wait()
    assert "Job" in [item["kind"] for item in yaml.safe_load_all(run.stdout)]
    assert run.stderr.splitlines()[-5:] == [
        "Would send the repository project/: 2 files, 10 B, and by --include 1 file, 5 B.",
        "      5 B  notes.txt",
        "      5 B  train.py",
        "      5 B  data/a.bin  (--include)",
        "Left out as keys or credentials: .env. --include FILE sends one, through the store.",
    ]
    assert not (project.folder / ".gangflow").exists()


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (
            "train.py",
            "data/a.bin exists on the machine that started this run, and was left out. Send it with --include data.",
        ),
        ("-- python3 -m generated", "The module generated, at generated.py, exists"),
    ],
)
def test_the_report_names_what_was_left_out(project, cluster, command, said):
    project.script("open('data/a.bin')")
    for name in ("data/a.bin", "generated.py"):
        project.write(name, "")
    project.write(".gitignore", "data\ngenerated.py")
    commit(project.folder)
    assert said in project.launch(*PODS, *command.split()).wait(1).stderr
    assert said in project.why()["advice"]


@pytest.mark.parametrize("line", ["TOKEN=hf_private python3 train.py", "true --token hf_private; python3 train.py"])
def test_a_shells_line_leaves_nothing_but_the_scripts_name_in_the_store(project, line):
    project.script("result(1)")
    assert project.launch("--", "sh", "-c", line).wait().result == 1
    store = project.folder / ".gangflow"
    assert os.listdir(store / "flows") == ["train"]
    assert [file for file in store.rglob("*") if file.is_file() and b"hf_private" in file.read_bytes()] == []


def test_a_flow_is_told_where_its_include_goes(project, cluster):
    project.flow(single("result(open('a.bin').read())"))
    project.write("a.bin", "data")
    said = "Send it with --include a.bin. That option goes before the flow's command."
    assert said in project.start("run", *PODS).wait(1).stderr
    assert project.run("--include", "a.bin", "run", *PODS).result == "data"


def test_a_variable_before_the_command_is_refused_without_its_value(project):
    refused = project.launch(*PODS, "--dry-run", "--", "TOKEN=hf_private", "python3", "-V").wait(1)
    assert refused.stderr.strip() == "Error: The command begins by setting TOKEN. Give that with --env or --secret."
