import os

import clickhouse_connect.cc_sqlalchemy.alembic  # noqa: F401  It registers the dialect with Alembic.
import sqlalchemy
from alembic import context

address = "clickhousedb://default@127.0.0.1:{PORT}/{DATABASE}".format_map(os.environ)
with sqlalchemy.create_engine(address).connect() as connection:
    context.configure(connection=connection)
    with context.begin_transaction():
        context.run_migrations()
