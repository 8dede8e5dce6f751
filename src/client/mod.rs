//! The client library, on the native protocol.

mod calls;
mod config;
mod core;
mod driver;
mod error;
mod handle;
mod lease;
mod lock;
mod streams;

pub use calls::{Answer, Operation};
pub use config::{Config, ConfigError, Credentials, Endpoint, crypto_provider, tls_config};
pub use driver::Wait;
pub use error::{Cause, Error, Result};
pub use handle::{Client, Pending};
pub use lease::Lease;
pub use lock::Lock;
pub use streams::{Changes, Watch};
