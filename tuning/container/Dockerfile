# From the repository's root: docker build -f tuning/container/Dockerfile -t flotilla .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --bin flotilla --root /installed

FROM debian:bookworm-slim
COPY --from=build /installed/bin/flotilla /usr/local/bin/flotilla
# kubeadm's manifest runs a command named etcd.
RUN ln -s flotilla /usr/local/bin/etcd && install -d -o 65532 -g 65532 -m 0700 /var/lib/flotilla
USER 65532:65532
WORKDIR /var/lib/flotilla
VOLUME /var/lib/flotilla
EXPOSE 2379 2380 2381
ENTRYPOINT ["flotilla"]
CMD ["serve"]
