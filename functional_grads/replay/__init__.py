"""`fg.compile`: recording the kernels of a call, and replaying them for later calls.

Start at `recording`. It runs a call under the `recorder`, whose kernels become a `program`, and
keeps a `transcript` of the user's functions, which a `dry_run` checks before each replay. `cache`
picks the recording for a call, and decides when another is worth making.
"""
