"""`gangflow run flow.py`, for flows that still import Metaflow."""

import pytest

from gangflow.flow.source import library_of

BASE = """
    import json
    import metaflow
    from metaflow import FlowSpec, Parameter, step
    from metaflow.exception import MetaflowException

    class Base(FlowSpec):
        alpha = Parameter("alpha", default=1)

        @step
        def start(self):
            assert self.alpha, "it is zero"
            self.next(self.train, num_parallel=2)

        @metaflow.environment(vars={"A": "b"})
        @metaflow.parallel
        @step
        def train(self):
            from metaflow.cards import Markdown
            self.rank = metaflow.current.parallel.node_index
            self.next(self.join)

        @step
        def join(self, inputs):
            print("RESULT", json.dumps([self.alpha, [task.rank for task in inputs]]))
            self.next(self.end)

        @step
        def end(self):
            pass
"""
FLOW = "from common.base import Base\nclass F(Base):\n    pass\nif __name__ == '__main__':\n    F()\n"


@pytest.fixture
def flow(project, tmp_path):
    project.write("common/base.py", BASE)
    project.write("flow.py", FLOW)
    project.write("../installed/metaflow/__init__.py", "raise SystemExit('the real one')")
    project.env["PYTHONPATH"] = str(tmp_path / "installed")


def test_it_runs_with_its_sibling_modules(project, flow, on):
    assert project.launch("--with", on, "flow.py", "--alpha", 3).wait().result == [3, [0, 1]]


def test_the_flows_own_commands_and_options(project, flow):
    idle = ["--no-pylint", "--event-logger=nullSidecarLogger", "--monitor", "nullSidecarMonitor"]
    assert "is valid" in project.launch("flow.py", *idle, "check").wait().stdout
    assert project.launch("flow.py", "--datastore", "local", "--quiet", "run", "--alpha=2").wait().result[0] == 2
    assert project.launch("flow.py", "--datastore=local", "--alpha=4").wait().result[0] == 4
    assert "Resume: gangflow resume " in project.launch("flow.py", "--alpha", 0).wait(1).stderr
    assert project.launch("--keep-warm", "1m", "flow.py").wait().result[0] == 1
    assert "command 'airflow'. Use `argo-workflows`" in project.launch("flow.py", "airflow", "create").wait(2).stderr
    assert "--nodes is for a script" in project.launch("--nodes", 2, "flow.py").wait(1).stderr
    assert "the real one" in project.launch("--script", "flow.py").wait(1).text


def test_a_flow_that_cannot_be_told_from_a_script(project, flow):
    project.write("flow.py", "import importlib\ntype('F', (importlib.import_module('common.base').Base,), {})()")
    assert project.launch("--flow", "flow.py").wait().result == [1, [0, 1]]


STEPS = "class F(FlowSpec):\n    @{}\n    def start(self): pass\n"


@pytest.mark.parametrize(
    ("source", "library"),
    [
        ("from metaflow import *\n" + STEPS.format("step"), "metaflow"),
        ("\ufeffimport metaflow as mf\r\n" + STEPS.format("mf.step(start=True)"), "metaflow"),
        ("from gangflow import FlowSpec, step as s\n" + STEPS.format("s"), "gangflow"),
        ("from metaflow import Flow\nfrom gangflow import FlowSpec, step\n" + STEPS.format("step"), "gangflow"),
        ("from metaflow import Flow\nprint(Flow('F').latest_run)", None),
        ("from common.base import Base\nclass Model: pass", None),
        ("from zenml import step\n" + STEPS.format("step"), None),
        ("import metaflow\nclass A(B): pass\nclass B(A): pass", None),
        ("def (", None),
    ],
)
def test_what_counts_as_a_flow(project, flow, source, library):
    assert library_of(str(project.write("other.py", source.encode()))) == library


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("from metaflow import batch; batch(cpu=1)", "Error: gangflow does not offer Metaflow's 'batch'. Use @kub"),
        ("from metaflow import FlowMutator\nclass M(FlowMutator): pass", "Error: gangflow does not offer"),
        ("from metaflow import DeployedFlow; DeployedFlow.from_deployment", "Error: gangflow does not offer"),
        ("from gangflow import NBDeployer", "Use the commands"),
        ("import metaflow.plugins", "does not offer Metaflow's metaflow.plugins"),
        ("from metaflow.exception import CommandException", "Metaflow's metaflow.exception.CommandException."),
        ("1 / 0", 'flow.py", line 1'),
    ],
)
def test_a_name_that_is_not_offered(project, flow, line, said):
    project.write("flow.py", f"{line}\n{FLOW}")
    assert said in project.launch("flow.py").wait(1).stderr


def test_a_name_that_is_only_imported_gives_a_notice(project, flow):
    guarded = "try:\n    from metaflow import torchrun\nexcept ImportError:\n    print('no extension')\n"
    project.write("flow.py", f"from metaflow import batch\n{guarded}{FLOW}")
    done = project.launch("flow.py").wait()
    assert done.result == [1, [0, 1]]
    assert done.stderr.count("does not offer Metaflow's 'batch'. Use @kubernetes") == 1
    assert "no extension" in done.stdout


def test_metaflows_version_and_longer_paths(project, flow):
    imports = """
        import gangflow, metaflow
        from metaflow import metaflow_version
        from metaflow._vendor import click
        from metaflow.datatools import S3
        from metaflow.runner.metaflow_runner import Runner
        from metaflow.user_configs.config_parameters import ConfigValue

        assert (S3, Runner, ConfigValue) == (gangflow.S3, gangflow.Runner, gangflow.ConfigValue)
        assert click.Choice.__module__ == "click.types"
        print("versions", metaflow.__version__, metaflow_version.get_version())
    """
    project.write("paths.py", imports)
    project.write("flow.py", f"import paths\n{FLOW}")
    assert "versions 2.19.41+gangflow 2.19.41+gangflow" in project.launch("flow.py", "check").wait().stdout


def test_a_teams_metadata_service_gives_a_notice(project, flow):
    done = project.launch("flow.py", "--metadata=service", env={"METAFLOW_DEFAULT_METADATA": "service"}).wait()
    assert "needs no metadata service" in done.stderr
    assert "Use @kubernetes" in project.launch("flow.py", "--with", "batch").wait(1).stderr
