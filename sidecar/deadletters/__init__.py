"""Dead letters once they are stored: hand them to plugins, list, replay, purge, and return parked rows."""
