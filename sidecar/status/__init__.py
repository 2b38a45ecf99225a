"""What an operator can see of a running sidecar: each lane's state, its cause and its remedy."""
