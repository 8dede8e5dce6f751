#!/usr/bin/env bash
# Regenerates the Rust and Go code for the native protocol's schema. With --check, fails if the committed code is stale.
set -euo pipefail
cd "$(dirname "$0")"

# The generated code is only sound with the crate of the same version.
version=$(sed -n 's/^flatbuffers = "=\(.*\)"$/\1/p' ../Cargo.toml)
if [[ $(flatc --version) != "flatc version $version" ]]; then
    echo "flatc $version is needed (conda-forge: flatbuffers=$version)" >&2
    exit 1
fi

fresh=$(mktemp -d)
trap 'rm -r "$fresh"' EXIT
flatc --rust --gen-all -o "$fresh" flotilla.fbs
flatc --go --gen-all --gen-onefile --go-namespace schema -o "$fresh" flotilla.fbs
gofmt -w "$fresh"
for committed in generated/flotilla_generated.rs ../clients/go/internal/schema/flotilla_generated.go; do
    case ${1:-} in
        --check) diff -u "$committed" "$fresh/${committed##*/}" ;;
        "") cp "$fresh/${committed##*/}" "$committed" ;;
        *) echo "usage: $0 [--check]" >&2; exit 2 ;;
    esac
done
