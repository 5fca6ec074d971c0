"""python tests/chaos/runner.py --rounds N --seed S [--scripts | --places | --bad-nodes] [--cluster] [--jobs J]

Each round runs flow.py, kills parts of it at random moments, resumes until it succeeds, and checks the result, that
each task was committed once, and that nothing is left running. Round N has the seed S + N, which fixes its choices;
the machine's timing still varies. With --cluster, which needs GANGFLOW_TEST_CLUSTER, odd seeds use S3.

With --scripts each round runs train.py instead, and checks that every folder which is restored holds a state that the
script passed through. The seed also chooses the ranks, the way of saving, the folder and the store.

With --places such a round has spares, or with --cluster in turn spares, a size that a quota changes, and moved ranks.

With --bad-nodes each round plants a fault on a node or on a rank of the test cluster, and checks the verdict.
"""

import argparse
import collections
import contextlib
import shutil
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from chaos.flow_round import FlowRound
from chaos.node_round import NodeRound
from chaos.place_rounds import place_round
from chaos.script_round import ScriptRound

from support import cluster as clusters
from support.project import Project


class Outcome(NamedTuple):
    about: str
    kills: list[str]
    resumes: int
    failure: str | None


def play(seed, on_cluster, kind=FlowRound):
    """One round, in a folder that is kept only if it fails."""
    folder = Path(tempfile.mkdtemp(prefix=f"gangflow-chaos-{seed}-"))
    with contextlib.ExitStack() as stack:
        project, namespace = stack.enter_context(contextlib.closing(Project(folder))), None
        if on_cluster:
            variables = stack.enter_context(clusters.entered())
            namespace = stack.enter_context(contextlib.closing(clusters.Namespace(project, variables)))
            project.env["GANGFLOW_KUBERNETES_JOBSET"] = "false"  # the cluster may have the API and no controller
        game, failure = kind(seed, project, namespace), None
        try:
            game.play()
        except Exception as error:
            (folder / "output.txt").write_text(f"{traceback.format_exc()}\n{game.transcript()}\n")
            failure = f"{str(error).splitlines()[0][:200]}; see {folder}/output.txt"
    if not failure:
        shutil.rmtree(folder)
    return Outcome(game.about, game.kills, game.resumes, failure)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scripts", action="store_true")
    parser.add_argument("--places", action="store_true")
    parser.add_argument("--bad-nodes", action="store_true")
    parser.add_argument("--cluster", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="rounds at once")
    options = parser.parse_args()
    if options.cluster and clusters.KIND not in ("testcluster", "kubeconfig"):
        parser.error("set GANGFLOW_TEST_CLUSTER to `testcluster` or `kubeconfig`")
    if options.cluster and (options.scripts or options.places) and not clusters.IS_OURS:
        parser.error("a script needs GANGFLOW_TEST_CLUSTER=testcluster, whose pods' processes the runner can kill")
    if options.bad_nodes and not (options.cluster and clusters.IS_OURS):
        parser.error("--bad-nodes needs --cluster, and GANGFLOW_TEST_CLUSTER=testcluster")
    kind = NodeRound if options.bad_nodes else ScriptRound if options.scripts else FlowRound
    if options.places:
        kind = place_round

    def timed(seed):
        began = time.monotonic()
        outcome = play(seed, options.cluster, kind)
        how = f"FAILED: {outcome.failure}" if outcome.failure else "ok"
        name = f"seed {seed} ({outcome.about})" if outcome.about else f"seed {seed}"
        print(f"{name}: {time.monotonic() - began:.1f} s, killed {outcome.kills}, {how}", flush=True)
        return outcome

    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = list(pool.map(timed, range(options.seed, options.seed + options.rounds)))
    failed, resumes = sum(bool(each.failure) for each in outcomes), sum(each.resumes for each in outcomes)
    print(f"\n{len(outcomes) - failed} of {len(outcomes)} rounds passed, with {resumes} resumes. Kills that landed:")
    for kind, count in collections.Counter(kind for each in outcomes for kind in each.kills).most_common():
        print(f"{count:6} {kind}")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
