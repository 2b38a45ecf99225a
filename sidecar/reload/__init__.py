"""Moving a running sidecar to new settings."""
