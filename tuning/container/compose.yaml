# Three members on one host, for development: docker compose -f tuning/container/compose.yaml up --wait
# They have no TLS, so their client ports are published on loopback only.
x-member: &member
  image: flotilla
  build: {context: ../.., dockerfile: tuning/container/Dockerfile}
  # Docker's default profile refuses io_uring.
  security_opt: [seccomp=seccomp.json]
  cap_drop: [ALL]
  restart: unless-stopped
  command:
    - etcd
    - --data-dir=/var/lib/flotilla/data
    - --listen-client-urls=http://0.0.0.0:2379
    - --listen-peer-urls=http://0.0.0.0:2380
    - --initial-cluster=node1=http://node1:2380,node2=http://node2:2380,node3=http://node3:2380
    - --auto-compaction-retention=5m
  healthcheck:
    test: [CMD, etcdctl, endpoint, health]
    interval: 5s
    timeout: 10s

services:
  node1:
    <<: *member
    environment: {ETCD_NAME: node1, ETCD_ADVERTISE_CLIENT_URLS: "http://node1:2379"}
    ports: ["127.0.0.1:2379:2379"]
    volumes: [node1:/var/lib/flotilla]
  node2:
    <<: *member
    environment: {ETCD_NAME: node2, ETCD_ADVERTISE_CLIENT_URLS: "http://node2:2379"}
    ports: ["127.0.0.1:2389:2379"]
    volumes: [node2:/var/lib/flotilla]
  node3:
    <<: *member
    environment: {ETCD_NAME: node3, ETCD_ADVERTISE_CLIENT_URLS: "http://node3:2379"}
    ports: ["127.0.0.1:2399:2379"]
    volumes: [node3:/var/lib/flotilla]

volumes: {node1: {}, node2: {}, node3: {}}
