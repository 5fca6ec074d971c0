import shlex

import pytest

from gangflow.exception import GangflowError
from gangflow.runner.script.names import name_of


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("my-train.py --config base.py", "my_train"),
        ("-m pkg.train --config base.py", "pkg_train"),
        ("./run.sh eval.py", "run"),
        ("python -u -m pkg.train --model net.py", "pkg_train"),
        ("python -c 'import this' x.py", "python"),
        ("python -m torch.distributed.run --nproc 2 train.py", "train"),
        ("torchrun --standalone --nproc_per_node gpu tools/train.py configs/net.py", "train"),
        ("accelerate launch --config_file a.yaml -m pkg.fit", "pkg_fit"),
        ("env -i A=b timeout 10m uv run --with rich axolotl train a.yaml", "axolotl"),
        ("llamafactory-cli train --config net.py", "llamafactory_cli"),
        ("mim train configs/net.py", "mim"),
        ("launcher train.py", "train"),
        ("bash -e scripts/fit.sh", "fit"),
        ("sh -c 'cd src && pip install -r r.txt; A=1 exec python fit.py 2>&1 | tee log; echo done'", "fit"),
        ("bash -lc 'export T=$(cat token); tool hunter2 > out'", "tool"),
        ("sh -c 'echo hunter2'", "echo"),
        ('sh -c "echo \'"', "sh"),
    ],
)
def test_a_run_is_named_after_the_program_that_does_the_work(command, name):
    assert name_of(shlex.split(command), None) == name


def test_a_given_name_is_checked():
    assert name_of(["train.py"], "lr-0.1") == "lr_0_1"
    for name in ("", "../", "x" * 61):
        with pytest.raises(GangflowError, match="--name takes"):
            name_of(["train.py"], name)
