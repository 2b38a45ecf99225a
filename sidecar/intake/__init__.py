"""From a request's rows to a lane: check, admit, group commit, and wait for delivery."""
