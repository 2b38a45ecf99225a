"""The only code that touches NATS: lanes, their chunks, cursors, leases and budgets."""
