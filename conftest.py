pytest_plugins = ["sidecar.testing", "tests.shards"]
