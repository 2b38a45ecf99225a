apiVersion: v2
name: example
description: An application of your own with ingest-sidecar beside it. Copy it, and change the application
version: 0.1.0
kubeVersion: ">=1.29.0-0"
dependencies:
  # charts/sidecar is a link to the library. A chart kept elsewhere adds `repository: file://…/helm/library`.
  - name: sidecar
    version: 0.1.0
