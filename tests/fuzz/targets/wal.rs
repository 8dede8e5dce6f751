#![no_main]

flotilla_fuzz::fuzz!(flotilla::engine::storage::fuzzing::WAL);
