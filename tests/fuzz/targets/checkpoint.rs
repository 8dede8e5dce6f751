#![no_main]

flotilla_fuzz::fuzz!(flotilla::node::fuzzing::CHECKPOINT);
