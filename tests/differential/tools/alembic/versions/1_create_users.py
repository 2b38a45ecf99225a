"""Create the users, and add the first ten."""

from alembic import op
from clickhouse_connect.cc_sqlalchemy import engines, types
from sqlalchemy import Column

revision = "1"
down_revision = None


def upgrade():
    users = op.create_table(
        "users", Column("id", types.UInt32), Column("name", types.String), engines.MergeTree(order_by="id")
    )
    op.bulk_insert(users, [{"id": n, "name": f"user {n}"} for n in range(10)])
