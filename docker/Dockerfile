# From the repository's root: docker build -f docker/Dockerfile -t stagewise:0.1.0 .
# Any base will do that has Python 3.11 or newer, with venv, as `python3`.
ARG BASE=docker.io/library/python:3.11-slim

FROM ${BASE} AS build
# For example `examples`, or `examples,ray`.
ARG EXTRAS=""
WORKDIR /source
COPY . .
RUN python3 -m venv /opt/stagewise \
    && /opt/stagewise/bin/pip install --no-cache-dir --constraint constraints.txt \
        ".${EXTRAS:+[${EXTRAS}]}"

FROM ${BASE}
COPY --from=build /opt/stagewise /opt/stagewise
# Mount or copy your own pipeline over this one.
COPY configs/quickstart /pipelines
# Group 0 may write too, for platforms that pick a user id of their own.
RUN useradd --uid 10001 --no-create-home --home-dir /cache stagewise \
    && install --directory --owner 10001 --group 0 --mode 775 /cache
ENV PATH=/opt/stagewise/bin:${PATH} \
    HF_HOME=/cache/huggingface \
    STAGEWISE_CACHE_DIR=/cache/stagewise \
    STAGEWISE_HOST=0.0.0.0 \
    STAGEWISE_PORT=50051 \
    STAGEWISE_HTTP_PORT=8080 \
    STAGEWISE_PATHS=/pipelines/pipeline.yaml
COPY docker/healthcheck.py /opt/healthcheck.py
USER 10001
WORKDIR /pipelines
# gRPC; metrics and probes; and HTTP inference, which STAGEWISE_REST_PORT=8000 switches on.
EXPOSE 50051 8080 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["python3", "/opt/healthcheck.py"]
ENTRYPOINT ["stagewise"]
CMD ["serve"]
