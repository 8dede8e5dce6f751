# From the repository's root: docker build -f tuning/container/Dockerfile -t flotilla .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --bin flotilla --root /installed

FROM debian:bookworm-slim
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates libssl3 && rm -r /var/lib/apt/lists
COPY --from=build /installed/bin/flotilla /usr/local/bin/flotilla
COPY tuning/container/seccomp.json /usr/share/flotilla/seccomp.json
# Manifests and health checks that were written for etcd's image run these names.
RUN ln -s flotilla usr/local/bin/etcd && ln -s flotilla usr/local/bin/etcdctl
# A new named volume takes its owner from the image, so the usual data directories are there.
RUN install -d -o 65532 -g 65532 -m 0700 var/lib/flotilla var/lib/etcd etcd-data
USER 65532:65532
WORKDIR /var/lib/flotilla
VOLUME /var/lib/flotilla
EXPOSE 2379 2380 2381
# As in etcd's image there is no entry point, so a command names its program.
CMD ["flotilla", "serve"]
