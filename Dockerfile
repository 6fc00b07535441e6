# Two targets: `cpu` (the default) and `cuda`. The base needs only Python 3.11 or later.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build-cpu
ENV PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt pyproject.toml README.md ./
COPY client client
COPY protos protos
COPY server server
RUN python3 -m venv /opt/poolserve && /opt/poolserve/bin/pip install -c constraints.txt .

# The CUDA libraries are installed as wheels. The container runtime mounts the driver.
FROM build-cpu AS build-cuda
COPY deploy/requirements-cuda.txt ./
RUN /opt/poolserve/bin/pip install -c constraints.txt -r requirements-cuda.txt

FROM ${BASE_IMAGE} AS runtime
# A volume mounted at /run/poolserve for --socket-dir inherits this owner.
RUN useradd --uid 10001 --no-create-home --home-dir /tmp poolserve \
    && install -d -o poolserve /run/poolserve
# On this address, start-up fails unless TLS files or --insecure are set.
ENV PATH=/opt/poolserve/bin:$PATH \
    POOLSERVE_LISTEN=0.0.0.0:50051 \
    POOLSERVE_METRICS_LISTEN=0.0.0.0:9464
USER 10001
EXPOSE 50051 9464
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["python3", "-c", \
    "import http.client, os; \
port = os.environ['POOLSERVE_METRICS_LISTEN'].rpartition(':')[2]; \
probe = http.client.HTTPConnection('127.0.0.1', int(port)); \
probe.request('GET', '/readyz'); \
raise SystemExit(probe.getresponse().status != 200)"]
ENTRYPOINT ["poolserve"]
CMD ["serve"]

FROM runtime AS cuda
# The driver caches compiled PTX under $HOME, which is /tmp. Its default limit is 1 GiB.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility CUDA_CACHE_MAXSIZE=16777216 \
    CUPY_CACHE_IN_MEMORY=1 CUPY_CACHE_DIR=/tmp
COPY --from=build-cuda /opt/poolserve /opt/poolserve

FROM runtime AS cpu
COPY --from=build-cpu /opt/poolserve /opt/poolserve
