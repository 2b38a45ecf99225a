apiVersion: v2
name: gateway
description: ingest-sidecar behind a Service, for many clients to share
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.30.0-0"
dependencies:
  # charts/sidecar is a link to the library, which `helm package` copies in.
  - name: sidecar
    version: 0.1.0
