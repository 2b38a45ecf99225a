apiVersion: v2
name: sidecar
description: Adds ingest-sidecar to your own workload, as a native sidecar container
type: library
# Charts that depend on this one name this version, so it rises only when they must change.
version: 0.1.0
appVersion: 0.3.0
kubeVersion: ">=1.29.0-0"
