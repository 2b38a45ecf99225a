"""The errors of ClickHouse that mean something to this plugin."""

NO_SUCH_COLUMN = 47
NO_SUCH_TABLE = 60
NO_SUCH_DATABASE = 81
NO_SUCH_MACRO = 139
ACCESS_DENIED = 497
