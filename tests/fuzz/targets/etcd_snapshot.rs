#![no_main]

flotilla_fuzz::fuzz!(flotilla::backup::etcd::fuzzing::SNAPSHOT);
