"""Refuses a sweep over credentials. Its values name runs and folders, so unlike an argument none can be masked."""

import os
from collections.abc import Iterator

from gangflow.core.masking import Masker, names_a_credential, secret_values
from gangflow.core.script import Script
from gangflow.exception import GangflowError
from gangflow.runner.sweep.grid import Grid, names_in


def refuse(script: Script, grid: Grid) -> None:
    """Raise if a value may be a credential: by its name, by its shape, or by the place that it is filled into."""
    for name in _suspects(script, grid):
        raise GangflowError(
            f"--sweep {name} may hold a credential, and a sweep's values are stored and shown. "
            "Pass credentials with --secret, and sweep over a word by which the script chooses one."
        )


def _suspects(script: Script, grid: Grid) -> Iterator[str]:
    secrets = {name: os.environ[name] for name in script.secrets if name in os.environ}
    masker = Masker(secret_values(secrets, {}, os.environ))
    words = [str(word) for word in script.command]
    for name, values in grid.items():
        options = [word for value in values for word in (f"--{name}", value)]
        if masker.command(options, []) != options:
            yield name
    for word, masked in zip(words, masker.command(words, []), strict=True):
        yield from (name for name in names_in(word) if word.count(f"{{{name}}}") > masked.count(f"{{{name}}}"))
    for variable, value in script.env.items():
        if names_a_credential(variable):
            yield from (name for name in names_in(str(value)) if name in grid)
