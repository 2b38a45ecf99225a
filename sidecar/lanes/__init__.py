"""The lanes that are kept in JetStream: their chunks, cursors, leases and budgets."""
