"""The transport: the connection to NATS, JetStream's API and the KV bucket. It knows nothing of lanes."""
