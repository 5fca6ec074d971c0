"""A manifest's progress bars, on a terminal and in the store."""

import re

from support.manifests import container, save, template, training
from support.project import TOOL, eventually

# It draws as tqdm does, and so slowly that a container runtime would hold the line back for an hour.
CODE = r"""
    for step in range(10**6):
        print(f"\rpod {env['PROCESS_ID']}: {step} steps", end="", file=sys.stderr, flush=True)
        time.sleep(0.3)
        if os.path.exists("end"):
            break
    print(f"\rpod {env['PROCESS_ID']}: all steps", file=sys.stderr)
"""


def test_each_pods_bar_is_in_the_view_and_only_its_last_state_is_a_line(project, terminal, on, request, tmp_path):
    where = ["--with", on] * (on == "kubernetes")
    if where:
        request.getfixturevalue("own_cluster").become("--clusterrole=edit")
    main = container(CODE, "jax", workingDir=str(tmp_path), volumeMounts=[{"name": "a", "mountPath": str(tmp_path)}])
    pod = template(main, volumes=[{"name": "a", "hostPath": {"path": str(tmp_path)}}])
    job = training("JAXJob", {"Worker": {"template": pod, "replicas": 2}}, name="my-job")
    screen = terminal(TOOL, "run", save(project, job), *where)
    bars = [rf"^    my-job-worker-{n}: pod {n}: \d+ steps$" for n in range(2)]
    screen.wait_for(r" my-job .* 2 pods running$", *bars)
    eventually(lambda: re.search(r"\[my-job-worker-0\] pod 0: \d+ steps", project.tool("logs", "my-job").text))
    (tmp_path / "end").touch()
    assert sorted(re.findall(r"pod \d: \w+ steps", screen.wait())) == ["pod 0: all steps", "pod 1: all steps"]
