#![no_main]

flotilla_fuzz::fuzz!(flotilla::wire::fuzzing::REPLIES);
