"""Runs a script once for each combination of some values.

A sweep is a run with no task of its own, and each combination is an ordinary run of the script. So a combination has
its own record, logs, metrics and folders, and the sweep has the lease, the stop request and the driver for them all.

- `grid` makes each combination's script, and refuses what would be ambiguous or would collide.
- `plan` stores the code once, and readies every combination's run before the first one starts.
- `schedule` runs them in order, for `run` in a launcher, or for a driver.
- `working_copy` keeps a local combination apart from the others, and from later edits.
- `changes` tells whether a resumed sweep still runs the same command.
- `members` reads a sweep's runs from the store.
"""
