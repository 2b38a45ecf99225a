"""Dead letters: write them, hand them to plugins, list, replay and purge them, and return parked rows."""
