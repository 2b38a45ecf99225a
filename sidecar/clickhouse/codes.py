"""ClickHouse's error codes, under its own names and grouped by what they mean to the sidecar."""

BAD_ARGUMENTS = 36
UNKNOWN_IDENTIFIER = 47
UNKNOWN_TABLE = 60
UNKNOWN_DATABASE = 81
UNKNOWN_SETTING = 115
INCORRECT_DATA = 117
NO_ELEMENTS_IN_CONFIG = 139
TOO_MANY_SIMULTANEOUS_QUERIES = 202
NETWORK_ERROR = 210
MEMORY_LIMIT_EXCEEDED = 241
TABLE_IS_READ_ONLY = 242
TOO_MANY_PARTS = 252
"""Also stands for too many partitions in one insert."""
TOO_FEW_LIVE_REPLICAS = 285
UNKNOWN_STATUS_OF_INSERT = 319
VIOLATED_CONSTRAINT = 469
ACCESS_DENIED = 497
AUTHENTICATION_FAILED = 516
TABLE_IS_PERMANENTLY_READ_ONLY = 774
UNKNOWN_EXCEPTION = 1002

LOGIN = frozenset({192, 193, 194, 195, AUTHENTICATION_FAILED, 720})
MISSING = frozenset({UNKNOWN_TABLE, UNKNOWN_DATABASE})
GRANT = frozenset({291, ACCESS_DENIED})
NO_SUCH_FORMAT = frozenset({73, 85})
OVERLOADED = frozenset({TOO_MANY_SIMULTANEOUS_QUERIES, MEMORY_LIMIT_EXCEEDED, 439, 745})
"""Too many queries, or out of memory, threads or CPU."""

SERVER_REFUSALS = LOGIN | {164, 201, TOO_MANY_SIMULTANEOUS_QUERIES, 203, 745}
"""These come before anything is written. Any other server error can strike after a part is committed."""
SERVER = SERVER_REFUSALS | {95, 96, 159, 160, 173, 209, NETWORK_ERROR, 225, 236, 243, 244, 279, 297, 364}
SERVER |= {UNKNOWN_STATUS_OF_INSERT, 394, 425, 439, 499, 700, 735, 749, 762, 776, 777, 778, 904, 999, 1000}

BETWEEN_COMMITS = frozenset({TABLE_IS_READ_ONLY, 286})
"""A replicated table can also raise these after it has committed the first of a batch's partitions."""
_CLOSED = BETWEEN_COMMITS | {TOO_MANY_PARTS, TOO_FEW_LIVE_REPLICAS, 692, TABLE_IS_PERMANENTLY_READ_ONLY}
UNWRITABLE = _CLOSED | {254, 265, 289, 369, 415, 574}
"""The table is there, but takes no inserts for now."""
TABLE_REFUSALS = MISSING | GRANT | _CLOSED
TABLE = TABLE_REFUSALS | UNWRITABLE

STATEMENT = frozenset({15, 16, 44, 73, UNKNOWN_SETTING, 452})
ROW = frozenset({6, 25, 26, 27, 33, 38, 41, 69, 70, 72, INCORRECT_DATA, 130, 131, 321, 349, 376, 407, 467})
ROW |= {VIOLATED_CONSTRAINT, 675, 676, 691}
"""Known to blame a row. A code that is in no group is judged by experiment, so this need not be complete."""
