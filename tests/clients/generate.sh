#!/usr/bin/env bash
# Generates the Go and Python code for the native protocol's schema, which the example clients import.
set -euo pipefail
cd "$(dirname "$0")"
generate=(flatc --gen-object-api --gen-onefile --gen-all)
"${generate[@]}" --go --go-namespace schema -o go/schema ../../schema/flotilla.fbs
"${generate[@]}" --python -o python ../../schema/flotilla.fbs
