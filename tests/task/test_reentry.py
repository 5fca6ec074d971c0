"""A library that starts the task's command line again gets back into the step."""

import pytest

from support import flows

AGAIN = """
def start_again():
    if "AGAIN" not in os.environ:
        subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "AGAIN": "1"})
    return "AGAIN" in os.environ
"""


def test_the_process_sees_the_step_and_is_waited_for_and_stores_nothing(project, on):
    body = """
        self.by = "the task"
        if start_again():
            time.sleep(0.5)
            self.by = "the other"
            current.card.append(Markdown("dropped"))
            result([current.step_name, current.run_id, self.rate])
    """
    top = f"{AGAIN}\nfrom gangflow.cards import Markdown"
    source = flows.single(body, on, "card", top=top, then="result(self.by)")
    project.flow(source.replace("(FlowSpec):", "(FlowSpec):\n    rate = Parameter('rate', default=1)"))
    run = project.run("run", "--rate", "5")
    assert run.results == [["start", run.run_id, 5], "the task"]
    assert project.tool("ps", "--all").stdout.count("F/") == 1


def test_the_task_fails_with_the_error_of_that_process(project):
    project.flow(flows.single("if start_again():\n    raise KeyError('lost')\ntime.sleep(600)", top=AGAIN))
    project.run("run", code=1)
    assert project.why()["cause"]["type"] == "builtins.KeyError"


EXEC = """
def replace_program():
    if "step" in sys.argv and "AGAIN" not in os.environ:
        os.environ["AGAIN"] = "1"
        os.execv(sys.executable, [sys.executable, *sys.argv])
"""


@pytest.mark.parametrize("top", [EXEC, f"{EXEC}\nreplace_program()"], ids=["in the step", "at the top"])
def test_a_task_that_replaces_its_program_is_still_the_task(project, on, top):
    secret = "secrets(sources=[{'type': 'inline', 'options': {'env_vars': {'WORD': 'hunter' + '2'}}}])"
    body = "replace_program()\nself.seen = rank, os.environ['WORD'].upper()"
    project.flow(flows.gang(body, on, secret, size=2, top=top, then="result([task.seen for task in inputs])"))
    assert project.run("run").result == [[0, "HUNTER2"], [1, "HUNTER2"]]


def test_the_command_line_of_an_ended_task_starts_nothing(project):
    project.flow(flows.single("result(sys.argv[1:])"))
    arguments = project.run("run").result
    assert "a task that has ended" in project.run(*arguments, code=1).stderr


LIGHTNING = """
def fit(nodes):
    import pytorch_lightning as pl
    import torch

    class Line(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, index):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = pl.Trainer(accelerator="cpu", strategy="ddp", devices=2, num_nodes=nodes, max_steps=2, **quiet)
    model = Line()
    trainer.fit(model, torch.utils.data.DataLoader(torch.rand(16, 1)))
    seen = [trainer.global_rank, trainer.world_size, model.layer.weight.item()]
    print(f"RESULT {seen}\\n", end="", flush=True)  # in one write, since a node's processes share the stream
"""


@pytest.mark.framework
@pytest.mark.parametrize(("gang", "nodes"), [("", 1), ("pytorch_parallel", 2), ("parallel(nproc_per_node=2)", 1)])
def test_lightning_trains_on_two_devices(project, on, request, gang, nodes):
    if on == "kubernetes":
        request.getfixturevalue("torch_image")
    if gang:
        source = flows.gang(f"fit({nodes})", on, size=nodes, top=LIGHTNING).replace("@parallel", f"@{gang}")
    else:
        source = flows.single("fit(1)", on, top=LIGHTNING)
    project.flow(source)
    ranks, sizes, weights = zip(*sorted(project.run("run").results), strict=True)
    assert (ranks, set(sizes), len(set(weights))) == (tuple(range(2 * nodes)), {2 * nodes}, 1)
    assert project.tool("ps", "--all").stdout.count("F/") == 1
