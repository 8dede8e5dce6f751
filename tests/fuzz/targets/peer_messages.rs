#![no_main]

flotilla_fuzz::fuzz!(flotilla::runtime::fuzzing::MESSAGES);
