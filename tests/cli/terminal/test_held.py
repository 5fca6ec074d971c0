"""What is held back while a debugger has the terminal."""

from gangflow.cli.terminal.held import HeldEvents


def output(count):
    return {"kind": "output", "task": "train", "rank": 1, "lines": [(0, "stdout", "x")] * count}


def test_a_flood_is_counted_and_other_events_are_kept():
    held = HeldEvents(may_drop=True)
    notice = {"kind": "notice", "text": "late"}
    assert all(held.add(event, 0) for event in (output(10_000), output(3), output(4), notice))
    first, second, last = (event for event, _ in held.take())
    assert (first, second) == (output(10_000), notice)
    assert last["rank"] == 1 and last["lines"][0][2].startswith("(7 lines are missing here")


def test_output_for_a_pipe_or_a_file_is_never_held():
    held = HeldEvents(may_drop=False)
    assert not held.add(output(1), 0) and held.take() == []
