"""Random choices that lean towards one feature in each case, so that rare ones come up often enough."""

import random

FEATURES = frozenset({"variant", "distributed", "failing_defaults"})
"""What cases may hold beyond plain columns, tables and views."""
OPTIONAL = frozenset(
    {"json", "dynamic", "block_defaults", "block_views", "fine_views", "distributed_views"}
    | {"refusing_views", "uneven_nested"}
)
"""Features that are off unless asked for, since they are known to show a difference."""


class Dice(random.Random):
    def __init__(self, seed, features):
        super().__init__(seed)
        self._features = features
        self.focus = self.choice([None, *sorted(features)])

    def uses(self, feature, chance):
        """Whether to use it here: never if it is off, and mostly if it is this case's focus."""
        assert feature in FEATURES | OPTIONAL, feature
        return feature in self._features and self.random() < (0.75 if feature == self.focus else chance)
