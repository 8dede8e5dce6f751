#![no_main]

flotilla_fuzz::fuzz!(flotilla::engine::node::fuzzing::CHECKPOINT);
