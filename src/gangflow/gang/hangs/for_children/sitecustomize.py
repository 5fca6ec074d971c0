"""Installs the probe in each Python that a gang's step starts, such as the workers of `torchrun`.

This folder is first on the step's PYTHONPATH. The file runs in any Python, and so loads the probe without its package.
"""

import os
import sys


def _install_probe(folder: str) -> None:
    sys.path.insert(0, folder)
    try:
        __import__("probe")
    except (ImportError, SyntaxError):
        return  # this Python is too old
    finally:
        del sys.path[0]
    probe = sys.modules.pop("probe")
    if probe.FOLDER_VARIABLE in os.environ:
        probe.install(os.environ[probe.FOLDER_VARIABLE])


if __name__ == "sitecustomize":
    _here = os.path.dirname(__file__)
    _install_probe(os.path.dirname(_here))
    sys.path[:] = [folder for folder in sys.path if folder != _here]
    _this = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the one that this hides
    except ImportError:
        sys.modules[__name__] = _this
