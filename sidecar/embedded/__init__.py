"""Servers that the sidecar runs as its own children, and the lock on the folder that they write to."""
