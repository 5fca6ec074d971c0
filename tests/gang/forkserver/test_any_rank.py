"""What has been loaded ahead suits any rank, since no listed library reads a rank's variables as it loads."""

import os
import subprocess
import sys

import pytest

from gangflow.gang import barrier, frameworks
from gangflow.gang.forkserver.late_notes import MODULE
from gangflow.gang.forkserver.leading_imports import LIBRARIES
from gangflow.gang.forkserver.libraries import is_rank_variable, read_at_import

from ..harness import task_spec

# Python's own reads are recorded as each library loads. Those of native code can only be checked here.
NOTING_GETENV = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
char *getenv(const char *name) {
    dprintf(2, "GETENV %s\n", name);
    return ((char *(*)(const char *))dlsym(RTLD_NEXT, "getenv"))(name);
}
char *secure_getenv(const char *name) { return getenv(name); }
"""


@pytest.mark.framework
def test_no_listed_librarys_native_code_reads_a_ranks_variables(tmp_path):
    library = tmp_path / "noting.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library], input=NOTING_GETENV.encode(), check=True)
    command = [sys.executable, "-c", f"import {', '.join(LIBRARIES)}, {MODULE}"]
    done = subprocess.run(command, env=os.environ | {"LD_PRELOAD": library}, capture_output=True, text=True, check=True)
    read = {line.split()[1] for line in done.stderr.splitlines() if line.startswith("GETENV ")}
    assert {"OMP_NUM_THREADS", "TORCH_CPP_LOG_LEVEL"} <= read
    assert list(filter(is_rank_variable, read)) == []


@pytest.mark.parametrize("name", frameworks.built_in())
@pytest.mark.parametrize("nproc", [1, 2])
def test_a_spare_knows_ahead_all_that_any_rank_of_any_size_has_as_it_imports(name, nproc):
    def gang(nodes):
        rendezvous = frameworks.wiring(name, {"worker": nodes})
        return task_spec(sum(rendezvous["roles"].values()) * nproc) | {"framework": rendezvous, "nproc": nproc}

    ahead = read_at_import(barrier.known_ahead(gang(2), 0))
    for spec in (gang(1), gang(3)):
        with barrier.rank_variables(spec, 4, ["127.0.0.1"] * spec["size"]) as by_rank:
            assert [read_at_import(barrier.with_defaults(each)) for each in by_rank] == [ahead] * spec["size"]
