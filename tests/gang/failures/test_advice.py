"""The advice that ends a report."""

import pytest

from gangflow.core.causes import advice_for
from gangflow.runner.lifecycle import Failed


@pytest.mark.parametrize(
    ("retries", "path", "said"),
    [
        (0, "", "Add --retries to ride this out"),
        (2, "", "Its retries are used up. Allow more with --retries"),
        (2, "flow.py", "Its retries are used up. Allow more with @retry"),
    ],
)
def test_retries_that_were_given_are_not_advised_as_new(retries, path, said):
    verdict = {"cause": {"kind": "agent_lost", "message": ""}, "attempt": retries, "bystanders": [], "results": [None]}
    assignment = {"step": "a", "task": "a", "nproc": 1, "policy": {"retries": retries}, "program": {"path": path}}
    advice = Failed.by(verdict, assignment).report["advice"]
    assert advice == f"The process that watches the rank was killed. {said}, or resume."


@pytest.mark.parametrize(
    ("message", "names_qos"),
    [
        ("failed quota: team: must specify limits.cpu for: main; limits.memory for: main", True),
        ("maximum cpu usage per Pod is 4.  No limit is specified", True),
        ('resources.requests: Invalid value: "2": must be less than or equal to cpu limit of 1', True),
        ("exceeded quota: team, requested: limits.cpu=8, used: limits.cpu=0, limited: limits.cpu=4", False),
    ],
)
def test_a_refusal_for_lack_of_limits_names_the_option_that_sets_them(message, names_qos):
    advice = advice_for({"kind": "refused", "message": message}, has_retries=False, is_script=True)
    assert ('qos="guaranteed" in --with kubernetes' in advice) == names_qos
