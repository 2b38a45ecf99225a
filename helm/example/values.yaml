replicas: 2

# A stand-in for your application: it sends a row every second.
app:
  image: curlimages/curl:8.11.1

# helm/library/values.yaml has all of these.
sidecar:
  image:
    repository: ""
  settings:
    clickhouse:
      url: http://clickhouse:8123
      user: sidecar
      password: {secretKeyRef: {name: clickhouse, key: password}}
    queue:
      max_bytes: 2GiB
    dead_letters:
      max_bytes: 512MiB
  # Choose where rows wait: settings.nats.url, or one of the choices under `storage`.
  storage: {}
