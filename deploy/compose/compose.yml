# A team's installation on one machine: a scheduler on PostgreSQL and S3, and two agents. docs/install.md starts it.
name: runyard

x-runyard: &runyard
  image: ${RUNYARD_IMAGE:-runyard:0.1.0}
  # No registry has an image of Runyard's under that name.
  pull_policy: never
  restart: unless-stopped

x-agent: &agent
  <<: *runyard
  # Jobs are containers of the machine's own engine. They find their agent on loopback, and its files at the same path.
  network_mode: host
  user: "0"
  restart: on-failure
  environment:
    RUNYARD_JOIN:
  depends_on:
    scheduler: {condition: service_healthy}
  volumes:
    - /var/run/docker.sock:/var/run/docker.sock
    - ${RUNYARD_NODES:-/var/lib/runyard-nodes}:${RUNYARD_NODES:-/var/lib/runyard-nodes}

services:
  scheduler:
    <<: *runyard
    command: [server, --listen, "0.0.0.0:7070"]
    ports: ["${RUNYARD_LISTEN:-127.0.0.1:7070}:7070"]
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD:?put it in .env}
      AWS_ACCESS_KEY_ID: runyard
      AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?put it in .env}
      AWS_REGION: us-east-1
    volumes: ["home:/home/runyard", "./config.toml:/home/runyard/config.toml:ro"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    healthcheck:
      test: [CMD, runyard, server, status]
      interval: 2s
      retries: 60
    depends_on:
      postgres: {condition: service_healthy}
      s3: {condition: service_healthy}

  agent-1:
    <<: *agent
    command: [agent, --name, agent-1, --dir, "${RUNYARD_NODES:-/var/lib/runyard-nodes}/1"]

  agent-2:
    <<: *agent
    command: [agent, --name, agent-2, --dir, "${RUNYARD_NODES:-/var/lib/runyard-nodes}/2"]

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:15}
    restart: unless-stopped
    environment:
      POSTGRES_USER: runyard
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put it in .env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # While it is being set up, it answers on its socket alone.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, runyard]
      interval: 2s
      retries: 60

  s3:
    image: ${MINIO_IMAGE:-minio/minio}
    restart: unless-stopped
    # To MinIO on one disk, a folder is a bucket.
    entrypoint: [sh, -c, mkdir -p /data/runyard && exec minio server /data]
    environment:
      MINIO_ROOT_USER: runyard
      MINIO_ROOT_PASSWORD: ${S3_PASSWORD:?put it in .env}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes: ["s3:/data"]
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:9000/minio/health/cluster"]
      interval: 2s
      retries: 60

volumes:
  home:
  postgres:
  s3:
