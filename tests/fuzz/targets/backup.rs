#![no_main]

flotilla_fuzz::fuzz!(flotilla::backup::fuzzing::BACKUP);
