"""The real runtime, from `Runtime` down to the plan of a commit, under a seeded scheduler.

Only the edges are stand-ins: the clock, the event loops, threads, and the files of the store.
The faults that it must survive are listed in `docs/testing.md`.
"""
