# The embed example, scraped by Prometheus: docker compose -f docker/compose.yaml up --build
name: stagewise

services:
  stagewise:
    image: stagewise:0.1.0-examples
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: {EXTRAS: examples}
    environment:
      STAGEWISE_PATHS: /pipelines/embed/pipeline.yaml
      STAGEWISE_REST_PORT: "8000"
    volumes:
      - ../configs:/pipelines:ro
      - cache:/cache
    ports:
      - "127.0.0.1:50051:50051"  # Inference over gRPC.
      - "127.0.0.1:8000:8000"  # Inference over HTTP, and the status page with its form.
      - "127.0.0.1:8080:8080"  # Read-only: metrics, probes and the status page.
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    # Longer than the server's own 20 seconds of grace.
    stop_grace_period: 30s
    restart: unless-stopped

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

volumes:
  cache:
  metrics:
