# A Prefect server on Postgres, an S3 store and a GPU worker on one machine. Ports are published on loopback only.
#
#   export POSTGRES_PASSWORD=... AWS_ACCESS_KEY_ID=... AWS_SECRET_ACCESS_KEY=...   # choose them; letters and digits
#   docker compose -f deployments/compose.yaml up --build --detach
#   export PREFECT_API_URL=http://127.0.0.1:4200/api AWS_ENDPOINT_URL=http://127.0.0.1:8333
#   stepsafe deploy examples/generate-cifar.yaml --store s3://stepsafe/runs --run
name: stepsafe

x-stepsafe: &stepsafe
  build:
    context: ..
    dockerfile: deployments/Dockerfile
  restart: unless-stopped

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?choose a key for the S3 server}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?choose a secret for the S3 server}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for Postgres}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=prefect]
      interval: 3s
      retries: 20

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: [server, -s3, -dir=/data, -ip.bind=0.0.0.0, -master.telemetry=false]
    environment: *s3-keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:8333/healthz"]
      interval: 3s
      retries: 20

  bucket:
    image: chrislusf/seaweedfs:4.18
    entrypoint: [sh, -c, "echo 's3.bucket.create -name stepsafe' | weed shell -master=s3:9333 || true"]
    depends_on:
      s3: {condition: service_healthy}

  server:
    <<: *stepsafe
    command: [prefect, server, start, --host, 0.0.0.0]
    environment:
      PREFECT_API_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD}@postgres/prefect
      # Leases in memory are lost in a restart, and healthy scheduled runs then crash.
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
      PREFECT_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_UI_STATIC_DIRECTORY: /tmp/ui
    ports: ["127.0.0.1:4200:4200"]
    volumes: ["server:/home/ubuntu"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 30
    depends_on:
      postgres: {condition: service_healthy}

  worker:
    <<: *stepsafe
    environment:
      <<: *s3-keys
      AWS_ENDPOINT_URL: http://s3:8333
      PREFECT_API_URL: http://server:4200/api
    volumes: ["models:/models"]
    shm_size: 8gb
    stop_grace_period: 45s
    # Remove this section on a machine with no GPU.
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    depends_on:
      server: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

volumes:
  postgres:
  s3:
  server:
  models:
