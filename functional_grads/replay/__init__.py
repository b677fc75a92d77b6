"""`fg.compile`: recording the kernels of a call, and replaying them for later calls.

Start at `recording`, which runs a call under the `recorder` and turns its kernels into a `program`.
`cache` picks the recording that serves a call.
"""
