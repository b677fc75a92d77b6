"""Recording a call's tensor operations, and replaying them with no Python of the call's own.

Start at `recording`. It runs the call under a `tape`, turns that into a `program`, and keeps
what `state` finds that the call's Python can reach. `cache` picks the recording for a call.
"""
