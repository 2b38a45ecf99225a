"""What an operator can see and ask of a running sidecar: status, pause, drain and reload."""
