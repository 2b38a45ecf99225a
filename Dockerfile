ARG PYTHON_VERSION=3.11

FROM nats:2.15.1-scratch AS nats

# The full image has the compilers that some dependencies need.
FROM python:${PYTHON_VERSION}-bookworm AS build
WORKDIR /src
COPY pyproject.toml README.md LICENSE requirements-dev.txt ./
COPY sidecar sidecar
COPY plugins plugins
# Without --system-site-packages, Python would not see plugins that a pod installs with `pip install --user`.
RUN python -m venv --system-site-packages /opt/sidecar
RUN /opt/sidecar/bin/pip install --constraint requirements-dev.txt . ./plugins/dlq-s3

FROM python:${PYTHON_VERSION}-slim-bookworm
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -r /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --home-dir /var/lib/sidecar sidecar
COPY --from=nats /nats-server /usr/local/bin/nats-server
COPY --from=build /opt/sidecar /opt/sidecar
ENV PATH=/opt/sidecar/bin:$PATH PYTHONUNBUFFERED=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# A number, so that the kubelet can tell that it is not root.
USER 10001:10001
WORKDIR /var/lib/sidecar
EXPOSE 8124 9124
# Each restart of embedded NATS orphans a process, and only an init reaps those.
ENTRYPOINT ["tini", "--"]
CMD ["sidecar", "serve"]
