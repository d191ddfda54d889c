"""The blocking client. `generate_sync.py` makes all but `runtime.py` from the async one."""
