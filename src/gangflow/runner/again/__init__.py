"""Starts a run again from its record, for `gangflow rerun` and `gangflow resume`.

    recalling.py   the record with its masks filled in, and the run's settings
    unpacking.py   the stored code, as a copy on this machine
    workplace.py   the folder to work in, and the run's paths as they are there
    script.py      a script's command and options for that folder

These change the process's working folder and variables, so that the run is then started as any other is.
"""
