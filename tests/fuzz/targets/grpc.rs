#![no_main]

flotilla_fuzz::fuzz!(flotilla::protocol::etcd::fuzzing::GRPC);
