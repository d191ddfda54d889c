"""Runs untrusted code in microVMs."""

__version__ = "0.1.0"
