"""A round that plants a fault on a node or on a rank, and checks which of the two gangflow blames.

Even seeds plant it on a node, and odd ones on a rank. The seed also chooses the gang, where its pods begin, and how the
fault shows. The launcher has only the role `edit`.
"""

import json
import random

NODES = ("node1", "node2")
FAULTS = {
    "exception": "raise RuntimeError('it broke')",
    "exit_code": "sys.exit(3)",
    "signal": "os.kill(os.getpid(), signal.SIGSEGV)",
    "hardware": "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')",
}
SCRIPT = """
node = os.environ["GANGFLOW_NODE_NAME"]
rank = int(os.environ["RANK"])
if {condition}:
    {fault}
result([int(os.environ["TORCHELASTIC_RESTART_COUNT"]), node])
"""


def starting_on(node):
    """Return a pod overlay that prefers that node, more weakly than gangflow avoids one. None spreads the pods."""
    if node:
        rule = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
        terms = [{"weight": 20, "preference": {"matchExpressions": [rule]}}]
        return {"spec": {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}}}
    selector = {"matchLabels": {"app.kubernetes.io/part-of": "metaflow"}}
    terms = [{"weight": 100, "podAffinityTerm": {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}}]
    return {"spec": {"affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}}}


class NodeRound:
    resumes = 0

    def __init__(self, seed, project, namespace):
        chance = random.Random(seed)
        self.project = project
        self.namespace = namespace
        self.kind = chance.choice(list(FAULTS))
        self.pods = chance.choice([2, 2, 3])
        self.nproc = chance.choice([1, 1, 2])
        self.spares = chance.choice([0, 0, 1])
        self.node = chance.choice(NODES) if seed % 2 == 0 else None
        self.rank = chance.randrange(self.pods * self.nproc)
        self.start = (self.node or chance.choice(NODES)) if chance.random() < 0.3 else None
        self.kills = [f"{self.kind} on a {'node' if self.node else 'rank'}"]
        where = f"all on {self.start}" if self.start else "spread"
        self.about = f"{self.pods} pods of {self.nproc}, {self.spares} spares, {where}"
        self.run = None

    def play(self):
        project = self.project
        condition = f"node == {self.node!r}" if self.node else f"rank == {self.rank}"
        project.script(SCRIPT.format(condition=condition, fault=FAULTS[self.kind]))
        project.env["GANGFLOW_KUBERNETES_POD_OVERLAY"] = json.dumps(starting_on(self.start))
        self.namespace.become("--clusterrole=edit")
        gang = (f"--nodes={self.pods}", f"--nproc-per-node={self.nproc}", f"--spares={self.spares}")
        self.run = project.launch("--with", "kubernetes", *gang, "--retries=2", "train.py")
        if self.node:
            self._check_node_fault()
        else:
            self._check_rank_fault()

    def transcript(self):
        return self.run.text if self.run else ""

    def _check_node_fault(self):
        self.run.wait()
        last = max(attempt for attempt, _ in self.run.results)
        assert last > 0, "no rank ran on the bad node"
        assert self._blamed() == [self.node], f"it has blamed {self._blamed()}"

    def _check_rank_fault(self):
        self.run.wait({"exit_code": 3, "signal": 139}.get(self.kind, 1))
        why = self.project.why()
        assert (why["attempts"], why["cause"]["kind"], why["cause"]["rank"]) == (3, self.kind, self.rank), why
        assert not self._blamed(), f"it has blamed {self._blamed()}"
        assert "The gang leaves" not in self.run.text

    def _blamed(self):
        return [left["node"] for left in self.project.why()["left_nodes"]]
