#!/usr/bin/env bash
# Checks the Go and Python example clients against the golden frames, and then against a live server.
# It needs flatc, go and python3. FLOTILLA names the server's binary; by default a debug one is built.
set -euo pipefail
cd "$(dirname "$0")"
root=$(cd ../.. && pwd)

if [[ -z ${FLOTILLA:-} ]]; then
    cargo build --quiet --bin flotilla
    FLOTILLA=${CARGO_TARGET_DIR:-$root/target}/debug/flotilla
fi
mkdir -p "$root/target"
work=$(mktemp -d "$root/target/clients.XXXXXX")
server=
finish() {
    [[ -z $server ]] || { kill "$server" && wait "$server"; } || true
    rm -r "$work"
}
trap finish EXIT

./generate.sh
go -C go vet ./...
go -C go build -o "$work/example" .
python3 -m pip install --quiet --disable-pip-version-check --root-user-action ignore --target "$work/python" \
    --requirement python/requirements.txt

both() {
    "$work/example" "$@"
    PYTHONPATH=$work/python python3 python/example.py "$@"
}
both golden "$root/schema/golden_frames.txt"

# A loopback address of this run's own, so that the ports are free.
host=127.$((RANDOM % 200 + 20)).$((RANDOM % 250 + 1)).$((RANDOM % 250 + 1))
"$FLOTILLA" serve --data-dir "$work/data" --shards 4 \
    --listen-client-urls "http://$host:23790" --advertise-client-urls "http://$host:23790" \
    --listen-peer-urls "http://$host:23800" --initial-advertise-peer-urls "http://$host:23800" 2>"$work/log" &
server=$!
"$FLOTILLA" --endpoints "$host:23790" --command-timeout 60s endpoint health || { cat "$work/log"; exit 1; }
both live "$host:23790"
