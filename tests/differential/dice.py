"""Random choices that lean towards one feature in each case, so that rare ones come up often enough."""

import random

FEATURES = frozenset(
    {"json", "dynamic", "variant", "uneven_nested", "failing_defaults"}
    | {"distributed", "distributed_views", "fine_views", "refusing_views", "ingest"}
    | {"order", "clock", "time_zones", "joining_views"}
)
"""What cases may hold beyond plain columns, tables and views."""
OPTIONAL = frozenset({"block_defaults", "block_views"})
"""Off unless asked for, since docs/clients.md lists them: these see the whole batch."""


class Dice(random.Random):
    def __init__(self, seed, features):
        super().__init__(seed)
        self._features = features
        self.focus = self.choice([None, *sorted(features)])

    def uses(self, feature, chance):
        """Whether to use it here: never if it is off, and mostly if it is this case's focus."""
        assert feature in FEATURES | OPTIONAL, feature
        return feature in self._features and self.random() < (0.75 if feature == self.focus else chance)
