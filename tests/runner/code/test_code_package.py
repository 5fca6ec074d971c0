"""Which files are chosen for pods."""

import io
import os
import shutil
import string
import tempfile
import zipfile
from pathlib import Path

import pytest

from gangflow import GangflowError
from gangflow.runner.code import code_package, editables, upload
from gangflow.store import archives
from gangflow.store.folder import FolderStore
from gangflow.store.runs import RunRecords
from support.repositories import commit, git

KEY = "-----BEGIN " + "OPENSSH PRIVATE KEY-----\n" + "b3BlbnNzaC1rZXktdjEAAAAA" * 3 + "\n"


@pytest.fixture
def here(project, monkeypatch):
    """The project, with this process in its folder and its home."""
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("HOME", str(project.home))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return project


def write(project, names, content="x"):
    for name in names.split():
        project.write(name, content)


def chosen(file="train.py", **options):
    return code_package.choose(code_package.Request(file and Path(file), **options))


def sent(file="train.py", **options):
    """The names in the archive, less the repository's marker."""
    names = zipfile.ZipFile(io.BytesIO(chosen(file, **options).archive())).namelist()
    return [name for name in names if ".git/" not in name]


def included(**options):
    found = chosen(**options)
    return sorted(map(found.name, found.included))


def test_git_decides_in_a_repository(here):
    write(here, "train.py conf/env/lr.txt .project-root deleted.py")
    commit(here.folder)
    here.write(".gitignore", "env/\n*.bin\n")
    here.write(".git/info/exclude", "mine.py")
    here.write("../home/.config/git/ignore", "*.swp")
    write(here, "conf/env/new.txt a.bin mine.py a.swp .config/new.yaml")
    (here.folder / "deleted.py").unlink()
    assert sent() == [".config/new.yaml", ".gitignore", ".project-root", "conf/env/lr.txt", "train.py"]


def test_environments_and_the_store_stay_though_nothing_ignores_them(here):
    write(here, "train.py env/pyvenv.cfg env/a.py conda/conda-meta/x .gangflow/blobs/x a/__pycache__/a.pyc")
    commit(here.folder)
    write(here, ".venv/pyvenv.cfg .venv/bin/x node_modules/a.js")
    assert sent() == ["train.py"]


def test_submodules_nested_repositories_and_worktrees(here, monkeypatch):
    write(here, "train.py ../library/a.py nested/b.py nested/junk")
    here.write("nested/.gitignore", "junk\n.gitignore")
    commit(here.folder.parent / "library")
    git(here.folder, "init", "-q")
    git(here.folder, "submodule", "add", "-q", here.folder.parent / "library", "vendor")
    git(here.folder, "add", "train.py")
    git(here.folder, "commit", "-qm", "x")
    commit(here.folder / "nested")
    assert sent() == [".gitmodules", "nested/b.py", "train.py", "vendor/a.py"]
    git(here.folder, "worktree", "add", "-q", "../other")
    monkeypatch.chdir("../other")
    assert sent() == [".gitmodules", "train.py"]


def test_a_submodule_as_the_working_folder_brings_the_repository_around_it(here, monkeypatch):
    write(here, "conf.yaml ../library/train.py")
    commit(here.folder.parent / "library")
    git(here.folder, "init", "-q")
    git(here.folder, "submodule", "add", "-q", here.folder.parent / "library", "vendor")
    monkeypatch.chdir("vendor")
    assert sent() == [".gitmodules", "conf.yaml", "vendor/train.py"]


def test_the_marker_tells_the_top_and_the_commit_and_nothing_else(here, tmp_path):
    write(here, "train.py")
    commit(here.folder)
    git(here.folder, "remote", "add", "origin", "https://me:token@example.com/x")
    archives.unpack(chosen().archive(), str(tmp_path / "pod"))
    assert git(tmp_path / "pod", "rev-parse", "HEAD") == git(here.folder, "rev-parse", "HEAD")
    assert sorted(os.listdir(tmp_path / "pod/.git")) == ["HEAD", "objects", "refs"]


def test_links_stay_links_inside_and_are_followed_outside(here, tmp_path):
    write(here, "train.py conf/a.yaml ../common/lib.py ../one.txt")
    links = {"alias": "conf", "whole": here.folder / "conf/a.yaml", "lib": "../common", "one": "../one.txt"}
    for name, target in {**links, "up": "..", "broken": "absent", "conf/loop": "loop"}.items():
        (here.folder / name).symlink_to(target)
    commit(here.folder)
    pod = tmp_path / "elsewhere/pod"
    archives.unpack(chosen().archive(), str(pod))
    assert [os.readlink(pod / name) for name in ("alias", "whole", "broken")] == ["conf", "conf/a.yaml", "absent"]
    assert [(pod / name).read_text() for name in ("alias/a.yaml", "lib/lib.py", "one")] == ["x"] * 3
    assert not (pod / "lib").is_symlink() and not (pod / "one").is_symlink()


def test_a_link_to_much_data_is_not_followed_unless_it_is_included(here, monkeypatch):
    monkeypatch.setattr(code_package, "MAX_BYTES", 100)
    write(here, "train.py")
    here.write("../disk/large", "x" * 200)
    (here.folder / "data").symlink_to("../disk")
    commit(here.folder)
    assert sent() == ["data", "train.py"]
    assert (sent(include=["data/large"]), included(include=["data/large"])) == (["train.py"], ["data/large"])


def test_odd_names(here):
    names = ["-a", "a\nb", "a b", 'q"\\', "train.py", "żółw"]
    for name in (*names, os.fsdecode(b"latin\xe9")):
        here.write(name, "x")
    commit(here.folder)
    assert (sent(), included()) == (names, [os.fsdecode(b"latin\xe9")])


def test_the_working_folder_keeps_its_place(here, monkeypatch):
    write(here, "top.yaml src/train.py")
    commit(here.folder)
    (here.folder / "empty").mkdir()
    monkeypatch.chdir("empty")
    link = here.folder.parent / "link"
    link.symlink_to(here.folder)
    for file in ("../src/train.py", here.folder / "src/train.py", link / "src/train.py", None):
        assert sent(file) == ["src/train.py", "top.yaml"]
        assert chosen(file).name(os.getcwd()) == "empty"


def test_an_ignored_script_and_an_ignored_working_folder_are_sent(here, monkeypatch):
    here.write(".gitignore", ".gitignore\nscratch/\ntry.py")
    write(here, "lib.py try.py scratch/a/train.py scratch/a/conf.yaml scratch/b/other.py")
    commit(here.folder)
    assert sent("try.py") == ["lib.py", "try.py"]
    monkeypatch.chdir("scratch/a")
    assert sent() == sent(None) == ["lib.py", "scratch/a/conf.yaml", "scratch/a/train.py"]


def test_the_scripts_folder_is_sent_from_an_ignored_clone_or_a_hidden_folder(here):
    write(here, ".jobs/train.py .jobs/helper.py")
    assert sent(".jobs/train.py") == [".jobs/helper.py", ".jobs/train.py"]
    shutil.rmtree(".jobs")
    here.write(".gitignore", ".gitignore\nclones/")
    write(here, "conf.yaml clones/gpt/src/train.py clones/gpt/model.py clones/other.py")
    commit(here.folder / "clones/gpt")
    commit(here.folder)
    assert sent("clones/gpt/src/train.py") == ["clones/gpt/model.py", "clones/gpt/src/train.py", "conf.yaml"]


def test_over_the_limit_the_working_folder_goes_and_then_the_scripts(here, monkeypatch):
    write(here, "a/src/train.py a/conf.yaml lib/x.py")
    here.write("large", "x" * 200)
    commit(here.folder)
    monkeypatch.chdir("a")
    monkeypatch.setattr(code_package, "MAX_BYTES", 100)
    assert sent("src/train.py") == ["conf.yaml", "src/train.py"]
    assert sent("src/train.py", imported=[f"{here.folder}/lib"]) == ["a/conf.yaml", "a/src/train.py", "lib/x.py"]
    here.write("a/large", "x" * 200)
    assert sent("src/train.py") == ["src/train.py"]
    here.write("a/src/large", "x" * 200)
    with pytest.raises(GangflowError, match=r"a large file there is .*src/large\. Send data with --include"):
        sent("src/train.py")
    assert len(sent("src/train.py", include=["src/large"], exclude=["large", "../large"])) == 3


def test_with_no_repository_an_ignore_file_still_counts_and_hidden_folders_stay(here):
    here.write(".gitignore", "secret.py\r\nbuild\\\n.gitignore".encode("utf-8-sig"))
    write(here, "src/train.py secret.py conf.yaml .project-root .cache/x")
    assert sent("src/train.py") == [".project-root", "conf.yaml", "src/train.py"]


def test_a_script_elsewhere_is_sent_beside_the_working_folder(here):
    write(here, "conf.yaml ../tools/train.py ../tools/helper.py ../private.txt")
    assert sent("../tools/train.py") == ["project/conf.yaml", "tools/helper.py", "tools/train.py"]


def test_neither_the_home_folder_nor_its_dotfiles_repository_is_a_project(here, monkeypatch):
    write(here, "../home/.bash_history ../home/diary.txt ../home/work/train.py")
    commit(here.home)
    monkeypatch.chdir(here.home / "work")
    assert sent() == ["train.py"]
    monkeypatch.chdir(here.home)
    assert sent("work/train.py") == ["work/train.py"]
    assert sent(None) == ["diary.txt", "work/train.py"]


def test_the_folder_of_temporary_files_is_no_project(here, monkeypatch):
    write(here, "others.txt work/train.py")
    monkeypatch.setattr(tempfile, "tempdir", str(here.folder))
    assert sent("work/train.py") == ["work/train.py"]


def test_without_git_only_a_folder_that_needs_none_is_sent(here, monkeypatch):
    write(here, "train.py a/b.txt .cache/x env/pyvenv.cfg")
    monkeypatch.setenv("PATH", "")
    assert sent() == ["a/b.txt", "train.py"]
    here.write("a/.gitignore", "b.txt")
    with pytest.raises(GangflowError, match="Install git"):
        sent()


def test_what_git_refuses_is_said_and_a_broken_repository_is_a_folder(here, monkeypatch):
    write(here, "train.py")
    commit(here.folder)
    with (
        monkeypatch.context() as foreign,
        pytest.raises(GangflowError, match=r"(?s)dubious ownership.*safe\.directory"),
    ):
        foreign.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
        sent()
    shutil.rmtree(".git")
    here.write(".git", "gitdir: /absent")
    assert sent() == ["train.py"]


def test_of_a_durable_folder_only_tracked_and_included_files_are_sent(here):
    write(here, "train.py out/.gitkeep")
    commit(here.folder)
    write(here, "out/old.pt out/start.pt")
    assert sent(durable=["out"]) == ["out/.gitkeep", "train.py"]
    assert included(durable=["out"], include=["out/start.pt"]) == ["out/start.pt"]
    assert len(sent(durable=[".", ".."])) == 4


def test_include_and_exclude(here):
    here.write(".gitignore", ".gitignore\ndata/")
    write(here, "train.py docs/a.md a/b.ckpt data/a.bin data/.hidden data/raw/b.bin data/raw/c.bin ../outside/d.bin")
    (here.folder / "data/empty").mkdir()
    commit(here.folder)
    assert sent(exclude=["docs/", "*.ckpt"]) == ["train.py"]
    options = {"include": ["data", "data/raw/c.bin"], "exclude": ["data/raw", "dosc"]}
    assert included(**options) == ["data/.hidden", "data/a.bin", "data/empty/", "data/raw/c.bin"]
    assert chosen(**options).idle_exclusions == ["dosc"]
    assert included(include=["data/*.bin", "../outside"]) == ["outside/d.bin", "project/data/a.bin"]
    assert sent(include=["."]) == ["train.py"]
    with pytest.raises(GangflowError, match="--include dtaa: there is no such file"):
        sent(include=["dtaa"])


def test_credentials_stay_unless_they_are_named(here):
    by_name = (
        ".env .env.production prod.env.bak .netrc id_rsa keys/id_ed25519 server.pem tls.key kubeconfig a/.kube/config "
        "credentials.json conf/secrets.yaml .aws/credentials store.p12"
    )
    by_content = {
        "deploy": KEY,
        "conf/hub.yaml": "token: hf_" + string.ascii_letters[:34],
        "notes.txt": "export GH=ghp_" + string.ascii_letters[:36],
        "account.json": '{"private_key": "' + KEY.replace("\n", "\\n") + '"}',
        "chain.pem": f"-----BEGIN CERTIFICATE-----\n{KEY}",
        "cluster.yaml": "clusters: []\ncurrent-context: a\nusers:\n- user:\n    token: abc\n",
        "requirements.txt": "--index-url https://me:s3cret@example.com/simple",
        "s3.ini": f"aws_secret_access_key = {'a' * 40}",
    }
    harmless = ".env.example credentials.py id_rsa.pub kubeconfig.py secrets.py train.py conf/env.yaml"
    write(here, f"{by_name} {harmless}")
    here.write("conf/blank.yaml", "token: hf_" + "x" * 34)
    for name, content in by_content.items():
        here.write(name, content)
    here.write("ca.pem", "-----BEGIN CERTIFICATE-----\nMIIB\n")
    here.write("requirements-dev.txt", "--index-url https://me:${TOKEN}@example.com/simple")
    here.write("parse.py", f"HEADER = {KEY.splitlines()[0]!r}")
    here.write("../home/.netrc", "x")
    (here.folder / "login").symlink_to(here.home / ".netrc")
    commit(here.folder)
    assert sent() == sorted([*harmless.split(), "ca.pem", "conf/blank.yaml", "parse.py", "requirements-dev.txt"])
    assert set(map(os.path.relpath, chosen().credentials)) == {*by_name.split(), *by_content, "login"}
    assert included(include=[".env", "keys"]) == [".env"]


def test_outside_a_repository_a_flow_takes_only_code_and_its_suffixes(here):
    write(here, "flow.py lib/a.py lib/b.R data.txt lib/prod.env .hidden/a.py")
    assert sent("flow.py", suffixes=[]) == ["flow.py", "lib/a.py", "lib/b.R"]
    assert sent("flow.py", suffixes=[".txt", ".env"]) == ["data.txt", "flow.py", "lib/a.py", "lib/b.R"]


def test_in_a_repository_a_flow_takes_all_and_over_the_limit_its_code(here, monkeypatch):
    write(here, "flows/flow.py lib.py conf.yaml")
    commit(here.folder)
    assert sent("flows/flow.py", suffixes=[]) == ["conf.yaml", "flows/flow.py", "lib.py"]
    monkeypatch.setattr(code_package, "MAX_BYTES", 100)
    here.write("flows/large.csv", "x" * 200)
    assert sent("flows/flow.py", suffixes=[]) == ["flows/flow.py", "lib.py"]


def test_a_pattern_names_no_credential_environment_or_excluded_file(here):
    write(here, "train.py conf/a.json conf/credentials.json conf/old/b.json conf/env/pyvenv.cfg conf/env/c.json")
    for pattern in ("conf/*", "conf/**/*.json"):
        options = {"include": [pattern], "exclude": ["conf/old"]}
        assert included(**options) == ["conf/a.json"]
        assert list(map(os.path.relpath, chosen(**options).credentials)) == ["conf/credentials.json"]
    assert included(include=["conf/c*", "conf/credentials.json"]) == ["conf/credentials.json"]


def test_logins_stay_in_a_linked_folder_and_in_an_included_history(here):
    write(here, "train.py ../home/.docker/config.json ../home/.docker/notes")
    (here.folder / "docker").symlink_to(here.home / ".docker")
    commit(here.folder)
    assert sent() == ["docker/notes", "train.py"]
    assert {".git/config", ".git/index"} & set(included(include=[".git"])) == {".git/index"}


def test_what_can_be_neither_sent_nor_meant_is_refused(here):
    write(here, "train.py")
    os.mkfifo("pipe")
    os.symlink("nowhere", "dangling")
    for name in ("pipe", "dangling"):
        with pytest.raises(GangflowError, match=f"--include {name}: there is no such file"):
            sent(include=[name])
    with pytest.raises(GangflowError, match="--exclude is given an empty path"):
        sent(exclude=[""])


def test_the_many_matches_of_a_pattern_share_one_alias(here, tmp_path):
    write(here, "train.py ../model.bin " + " ".join(f"../data/{number}.jpg" for number in range(300)))
    records = RunRecords(FolderStore(str(tmp_path / "store")), "train", "1")
    _, layout = upload.store(records, chosen(include=["../data/*.jpg", "../model.bin"]), editables.NONE, print)
    assert layout["aliases"] == {f"{tmp_path}/{name}": name for name in ("data", "model.bin", "project")}


def test_imported_folders_are_sent_though_git_ignores_them_if_they_fit(here, monkeypatch):
    here.write(".gitignore", ".gitignore\nvendor/\n.venv/")
    write(here, "train.py vendor/lib/src/lib.py vendor/other.py .venv/pyvenv.cfg .venv/lib/site-packages/a/b.py")
    commit(here.folder)
    imported = [str(here.folder / name) for name in ("vendor/lib/src", ".venv/lib/site-packages/a")]
    assert sent(imported=imported) == ["train.py", "vendor/lib/src/lib.py"]
    assert sent(imported=imported, exclude=["vendor"]) == ["train.py"]
    monkeypatch.setattr(code_package, "MAX_BYTES", (here.folder / "train.py").stat().st_size)
    assert sent(imported=imported) == ["train.py"]


def test_a_local_runs_package_is_small_and_always_fits(here, monkeypatch):
    write(here, "train.py models/net.py config.yaml ../home/alone.py ../home/notes.txt")
    here.write("snapshot.pt", bytes(2 << 20))
    (here.folder / "data").symlink_to(here.home)
    assert sent(is_local=True) == ["config.yaml", "data", "models/net.py", "train.py"]
    monkeypatch.setattr(code_package, "_MAX_LOCAL_FILES", 2)
    assert sent(is_local=True) == ["models/net.py", "train.py"]
    monkeypatch.setattr(code_package, "_MAX_LOCAL_FILES", 1)
    assert sent(is_local=True) == ["train.py"]
    monkeypatch.setattr(code_package, "_MAX_LOCAL_FILES", 100)
    monkeypatch.chdir(here.home)
    assert sent("alone.py", is_local=True) == ["alone.py"]
