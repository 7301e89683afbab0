services:
  main:
    image: ${REGISTRY}/web
    mem_limit: 256m
    depends_on:
      db: {condition: service_healthy}
      cache: {condition: service_healthy}
    healthcheck: {test: [CMD, python3, /srv/ask.py, rows], interval: 1s, retries: 300}
  db:
    image: ${REGISTRY}/postgres
    mem_limit: 512m
    volumes: ["rows:/var/lib/postgresql/data"]
    healthcheck: {test: pg_isready -h db, interval: 1s, retries: 300}
  cache:
    image: ${REGISTRY}/redis
    mem_limit: 128m
    healthcheck: {test: [CMD, redis-cli, ping], interval: 1s, retries: 300}
volumes:
  rows:
