"""What an operator can see and ask of a running sidecar: status, checks, orders to a lane, and reload."""
