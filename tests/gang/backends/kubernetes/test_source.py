"""The ConfigMaps that hold the pod-side source."""

import base64
import subprocess
import sys
import zipfile

from gangflow.gang.backends.kubernetes import source

REPORT = "import sys; main = lambda _: print(sys.modules['gangflow.gang.agent.pod'].__file__)"


def test_each_part_fits_and_a_pod_joins_them_into_an_archive_with_all_bytecode(tmp_path):
    mounted = tmp_path / "source"
    mounted.mkdir()
    for name in source.names():
        config_map = source.config_map(name)
        files = {key: base64.b64decode(value) for key, value in config_map["binaryData"].items()}
        files |= {key: value.encode() for key, value in config_map["data"].items()}
        assert sum(map(len, files.values())) < 0.9 * 2**20  # another Python's bytecode may be larger
        for key, content in files.items():
            with (mounted / key).open("xb") as file:
                file.write(content)
    assert (mounted / "door.py").exists()

    joined = tmp_path / "joined.zip"
    main = zipfile.ZipFile(mounted / "gangflow.zip").read("__main__.py").decode()
    main = main.replace(source.FOLDER, str(mounted)).replace(source.ARCHIVE, str(joined))
    main = main.replace("main(sys.argv[1])", f"{REPORT}; main(None)")
    done = subprocess.run([sys.executable, "-S", "-c", main], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == f"{joined}/gangflow/gang/agent/pod.pyc"
    with zipfile.ZipFile(joined) as archive:
        assert archive.testzip() is None
        names = set(archive.namelist())
    assert {"gangflow/__init__.py", "gangflow/client/__init__.py", "gangflow/gang/durable/node.py"} <= names
    assert [name for name in names if name.endswith(".py") and f"{name}c" not in names] == ["__main__.py"]


def test_private_parts_are_shared_with_no_run(monkeypatch):
    shared = source.names()
    monkeypatch.setattr(source, "_salt", b"")
    source.make_private()
    assert set(shared).isdisjoint(source.names())
