pytest_plugins = ["sidecar.testing"]
