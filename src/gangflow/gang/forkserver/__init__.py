"""Starts tasks quickly, as forks of a process that has loaded their libraries.

No program may be able to tell that it was forked. So the fork server loads only listed libraries, which are nearly all
of a task's cost, and each task runs the user's modules itself. A generator, a uuid, a pool or an open file that the
user's import made would otherwise be shared by every fork.

- `server` is the fork server's process, and `client` is its owner's side.
- `leading_imports` finds what may be loaded, and `libraries` loads it and checks that no fork could tell.
- `standby` holds the next attempt's process ready. `late_notes` learns what the running attempt imports late, `late`
  loads that, and `hidden` keeps it out of sight, as `registries` does what it registers.
- `pacing` has imports that nobody waits for give way to other processes.
- `ending` ends a fork as Python would end.
"""
