#![no_main]

flotilla_fuzz::fuzz!(flotilla::protocol::gateway::fuzzing::GATEWAY);
