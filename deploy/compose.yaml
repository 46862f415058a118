# MODELS=/srv/models KDTREE_API_KEY=... docker compose --file deploy/compose.yaml up
name: kdtree

services:
  kdtree:
    image: kdtree
    build:
      context: ..
      dockerfile: deploy/Containerfile
    command:
      - --model=/models/${MODEL:-Kimi-K2.6}
      - --draft-model=/models/${DRAFT_MODEL:-Kimi-K2.6-DFlash}
      - --served-model-name=${MODEL:-Kimi-K2.6}
      - --device=cuda
    environment:
      KDTREE_API_KEY: ${KDTREE_API_KEY:?make a key with openssl rand -hex 32}
    volumes:
      - ${MODELS:?name the folder that holds the models}:/models:ro
    # Published ports bypass the host's firewall, so these stay on loopback.
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:50051:50051
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
    # NCCL needs both.
    shm_size: 4gb
    ulimits:
      memlock: -1
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:8000/health"]
      interval: 10s
      start_period: 40m
    # Docker cannot tell a bad config from a crash, so restarts are counted.
    restart: on-failure:5
    # Longer than --shutdown-timeout.
    stop_grace_period: 1m
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
