# A cluster on one machine: two gateways, two schedulers and three nodes. See docs/deployment.md.
#
#     export AENV_API_KEY=e2b_$(openssl rand -hex 20) STORE_PASSWORD=$(openssl rand -hex 20)
#     docker compose --file deploy/compose.yaml up --build --wait
#     AENV_URL=http://127.0.0.1:8000 aenv node ls
name: aenv

x-database: &database
  AENV_DATABASE: postgres://aenv:${STORE_PASSWORD:?choose one for PostgreSQL and S3}@postgres/aenv

x-stores: &stores
  <<: *database
  AENV_OBJECT_STORE: s3://aenv/cluster
  AENV_S3_ENDPOINT: http://aenv:${STORE_PASSWORD}@s3:9000

x-role: &role
  image: aenv:0.1.0
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  restart: unless-stopped
  healthcheck:
    test: [CMD, curl, --fail, --silent, http://127.0.0.1:8000/health]
    interval: 5s
    start_period: 60s

x-gateway: &gateway
  <<: *role
  command: [serve, --role, gateway]
  environment: *database
  depends_on: [postgres]

# Compose stops a service before those that it depends on, so a scheduler is there to save a node's sandboxes.
x-node: &node
  <<: *role
  environment: *stores
  depends_on: [scheduler]
  privileged: true
  cgroup: host
  stop_grace_period: 10m

services:
  gateway-1:
    <<: *gateway
    ports: ["127.0.0.1:8000:8000"]
  gateway-2:
    <<: *gateway
    ports: ["127.0.0.1:8001:8000"]

  scheduler:
    <<: *role
    command: [serve, --role, scheduler]
    environment:
      <<: *stores
      AENV_API_KEY: ${AENV_API_KEY:?choose the key of the administrator}
    depends_on: [postgres, s3]
    stop_grace_period: 90s
    deploy:
      replicas: 2

  # A node's name is its host name. Loop and ublk devices appear only in the host's /dev. Each home has a path of its
  # own, as that names its cgroup.
  node-1:
    <<: *node
    hostname: node-1
    command: [serve, --role, node, --home, /var/lib/aenv-1]
    volumes: ["node-1:/var/lib/aenv-1", "/dev:/dev"]
  node-2:
    <<: *node
    hostname: node-2
    command: [serve, --role, node, --home, /var/lib/aenv-2]
    volumes: ["node-2:/var/lib/aenv-2", "/dev:/dev"]
  node-3:
    <<: *node
    hostname: node-3
    command: [serve, --role, node, --home, /var/lib/aenv-3]
    volumes: ["node-3:/var/lib/aenv-3", "/dev:/dev"]

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: aenv
      POSTGRES_PASSWORD: ${STORE_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql/data"]

  s3:
    # MinIO's last public image. Docker Hub no longer has any.
    image: quay.io/minio/minio:RELEASE.2025-09-07T16-13-09Z
    restart: unless-stopped
    entrypoint: [sh, -c, "mkdir -p /data/aenv && exec minio server /data"]
    environment:
      MINIO_ROOT_USER: aenv
      MINIO_ROOT_PASSWORD: ${STORE_PASSWORD}
    volumes: ["s3:/data"]

volumes:
  node-1:
  node-2:
  node-3:
  postgres:
  s3:
