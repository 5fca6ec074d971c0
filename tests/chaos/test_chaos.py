import sys

import pytest
from chaos.place_rounds import place_round
from chaos.runner import play
from chaos.script_round import ScriptRound

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="victims are found through /proc")


@pytest.mark.parametrize("seed", range(8))
def test_a_local_round(seed):
    assert play(seed, on_cluster=False).failure is None


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("seed", [0, 1], ids=["relay", "s3"])
def test_a_cluster_round(seed):
    assert play(seed, on_cluster=True).failure is None


@pytest.mark.parametrize("seed", range(3, 9))
def test_a_local_round_of_a_script(seed):
    assert play(seed, on_cluster=False, kind=ScriptRound).failure is None


def test_a_local_round_with_spares():
    assert play(0, on_cluster=False, kind=place_round).failure is None


@pytest.mark.usefixtures("own_cluster")
@pytest.mark.parametrize("seed", [0, 3], ids=["relay", "slow s3"])
def test_a_cluster_round_of_a_script(seed):
    assert play(seed, on_cluster=True, kind=ScriptRound).failure is None
