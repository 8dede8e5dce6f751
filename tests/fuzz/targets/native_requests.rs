#![no_main]

flotilla_fuzz::fuzz!(flotilla::native::fuzzing::REQUESTS);
