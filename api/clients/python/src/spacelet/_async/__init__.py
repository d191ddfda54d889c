"""The async client. `generate_sync.py` makes the blocking one from it."""
