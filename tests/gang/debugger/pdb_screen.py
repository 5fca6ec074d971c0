"""Typing at pdb's prompt on a `Screen`."""

import pytest

PROMPT = r"\(Pdb\)\Z"
PLACE = r"> .*\n(?:(?!->|> ).*\n){0,2}"  # of the current frame, whose path may wrap


@pytest.fixture
def typing(terminal):
    """Starts a command on a terminal that can be typed at."""
    return lambda *arguments, env=None: terminal(*map(str, arguments), env=env, has_keyboard=True)


def ask(screen, line, answer):
    """Type a line at the prompt, and return the screen once the answer is the last thing before the next."""
    screen.wait_for(PROMPT)
    screen.type(f"{line}\r")
    return screen.wait_for(rf"{answer}\n{PROMPT}")


def leave(screen, keys="c\r"):
    screen.wait_for(PROMPT)
    screen.type(keys)
