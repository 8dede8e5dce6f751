//! The client library, on the native protocol.
//!
//! A [`Client`] pipelines its calls on one connection, follows the primary through failovers, and retries writes so
//! that each applies once. An [`Error`] says whether a write may have been applied.
//!
//! Make one with `Client::tokio` or `Client::glommio`, which the cargo features of those names add, or with
//! [`Client::blocking`]. All three have the same methods, whose futures run on any executor or block in [`Wait::wait`].
//!
//! ```
//! # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/server.rs"));
//! # fn main() { with_server(|endpoint| {
//! use flotilla::client::{Client, Config, Wait};
//!
//! let client = Client::blocking(Config::new([endpoint])?)?;
//! let revision = client.put("greeting", "hello").wait()?;
//! let greeting = client.get("greeting").wait()?.expect("it was just written");
//! assert_eq!((greeting.value(), greeting.mod_revision()), (&b"hello"[..], revision));
//! # Ok(()) }) }
//! ```
//!
//! # Transactions and counters
//!
//! ```
//! # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/server.rs"));
//! # fn main() { with_server(|endpoint| {
//! # let client = flotilla::client::Client::blocking(flotilla::client::Config::new([endpoint])?)?;
//! # futures::executor::block_on(async {
//! use flotilla::api::{Compare, Put, Txn};
//!
//! let claim = |owner| Txn::when([Compare::missing("owner")]).then([Put::new("owner", owner)]);
//! assert!(client.execute(claim("ada")).await?.succeeded);
//! assert!(!client.execute(claim("grace")).await?.succeeded);
//!
//! // Calls that are awaited together share a write to the socket, and a write to the disk.
//! futures::future::try_join_all((0..100).map(|_| client.add("visits", 1))).await?;
//! assert_eq!(client.add("visits", 0).await?, 100);
//! # Outcome::Ok(()) })?;
//! # Ok(()) }) }
//! ```
//!
//! # A cache that misses nothing
//!
//! ```
//! # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/server.rs"));
//! # fn main() { with_server(|endpoint| {
//! # let client = flotilla::client::Client::blocking(flotilla::client::Config::new([endpoint])?)?;
//! # futures::executor::block_on(async {
//! use flotilla::api::{Put, Span};
//!
//! client.put("workers/a", "idle").await?;
//! let (workers, mut watch) = client.list_and_watch(Span::prefix("workers/")).await?;
//! assert_eq!(workers.len(), 1);
//!
//! // This key lives as long as the lease, which renews itself until it is dropped.
//! let lease = client.lease(60).await?;
//! client.execute(Put { lease: lease.id(), ..Put::new("workers/b", "idle") }).await?;
//! assert_eq!(watch.changes().await?.events[0].kv.key(), b"workers/b");
//! drop(lease);
//! assert!(watch.changes().await?.events[0].kv.is_deletion());
//! # Outcome::Ok(()) })?;
//! # Ok(()) }) }
//! ```
//!
//! # A lock that a former holder can't write through
//!
//! ```
//! # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/server.rs"));
//! # fn main() { with_server(|endpoint| {
//! # let client = flotilla::client::Client::blocking(flotilla::client::Config::new([endpoint])?)?;
//! # futures::executor::block_on(async {
//! use flotilla::api::{Put, Txn};
//!
//! let lock = client.lock("printer", 60).await?;
//! lock.execute([Put::new("printer-job", "report").into()]).await?;
//! let (guard, fence) = (lock.guard(), lock.fence());
//! lock.release().await?;
//!
//! assert!(client.lock("printer", 60).await?.fence() > fence);
//! let late = Txn::when([guard]).then([Put::new("printer-job", "stale")]);
//! assert!(!client.execute(late).await?.succeeded);
//! # Outcome::Ok(()) })?;
//! # Ok(()) }) }
//! ```

mod cache;
mod calls;
mod config;
mod dispatch;
mod driver;
mod error;
mod handle;
mod lease;
mod lock;
mod streams;

pub use cache::{Cache, CacheStatus};
pub use calls::{Answer, Operation};
pub use config::{Config, ConfigError, Credentials, Endpoint, crypto_provider, tls_config};
pub use driver::Wait;
pub use error::{Cause, Error, Result};
pub use handle::{Client, Pending};
pub use lease::Lease;
pub use lock::Lock;
pub use streams::{Changes, Watch};
