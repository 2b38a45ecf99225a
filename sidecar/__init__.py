"""Takes ClickHouse inserts over HTTP, holds them in NATS JetStream and delivers them in batches."""
