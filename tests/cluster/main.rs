//! Tests against real `flotilla serve` processes on loopback. They are one program, so that they are linked once.

mod support;

mod crashes;
mod membership;
mod overload;
mod quota;
mod service;
mod start_up;
mod tls;
