#![no_main]

flotilla_fuzz::fuzz!(flotilla::storage::fuzzing::WAL);
