"""`server.workers`: the further processes that take inserts on the same port."""
