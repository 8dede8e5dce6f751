#!/usr/bin/env bash
# To be sourced: one node for a script's own use.

# Takes the binary and a directory on a real file system. It sets `endpoint`, and returns once the node serves.
start_server() {
    # On a loopback address of its own, the ports are free.
    local host=127.$((RANDOM % 200 + 20)).$((RANDOM % 250 + 1)).$((RANDOM % 250 + 1))
    endpoint=$host:23790
    server_data=$(mktemp -d "$2/data.XXXXXX")
    "$1" serve --data-dir "$server_data" --log-level error \
        --listen-client-urls "http://$endpoint" --advertise-client-urls "http://$endpoint" \
        --listen-peer-urls "http://$host:23800" --initial-advertise-peer-urls "http://$host:23800" &
    server=$!
    "$1" --endpoints "$endpoint" --command-timeout 60s endpoint health >/dev/null || { stop_server && false; }
}

stop_server() {
    kill "$server" && wait "$server"
    rm -r "$server_data"
}
