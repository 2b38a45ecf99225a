"""Sort the users by name. ClickHouse cannot change a sorting key, so the table is copied."""

from alembic import op
from clickhouse_connect.cc_sqlalchemy import types
from sqlalchemy import Column

revision = "2"
down_revision = "1"


def upgrade():
    op.execute("INSERT INTO users VALUES (10, 'late')")
    op.execute("CREATE TABLE users_new AS users ENGINE = MergeTree ORDER BY name")
    op.execute("INSERT INTO users_new SELECT * FROM users")
    op.execute("EXCHANGE TABLES users AND users_new")
    op.drop_table("users_new")
    op.add_column("users", Column("visits", types.UInt32))
    op.execute("INSERT INTO users VALUES (11, 'newest', 3)")
