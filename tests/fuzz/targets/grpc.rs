#![no_main]

flotilla_fuzz::fuzz!(flotilla::protocol::grpc::fuzzing::GRPC);
