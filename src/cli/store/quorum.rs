//! Tells a cluster that has no primary from one that doesn't answer. A member holds a request while it waits for an
//! election, so to the client the two look alike.

use std::time::Duration;

use futures::executor::block_on;
use futures::future::join_all;

use crate::api::Error;
use crate::cli::connection::connect_to;
use crate::cli::exit::complain;
use crate::client::{self, Cause, Config};

/// An election is over sooner, and so is a member's answer about itself.
const WAIT: Duration = Duration::from_secs(1);

/// A member that has had no primary since it started refuses even to describe itself.
pub fn is_for_no_primary(error: &client::Error) -> bool {
    error.server_error() == Some(Error::NoPrimary)
}

/// True if some endpoint answers, and none that does knows a primary.
fn lacks_primary(config: &Config) -> bool {
    let clients = config.endpoints.iter().flat_map(|endpoint| connect_to(endpoint, config));
    let statuses = block_on(join_all(clients.map(async |client| client.with_timeout(WAIT).status().await)));
    let verdicts = statuses.iter().filter_map(|status| match status {
        Ok(status) => Some(status.primary.is_none()),
        Err(error) => is_for_no_primary(error).then_some(true),
    });
    verdicts.reduce(|all, one| all && one) == Some(true)
}

/// Says why, if the process is still waiting in a moment and that is for a primary.
pub fn warn_if_waiting(config: Config) -> std::io::Result<()> {
    let warn = move || {
        std::thread::sleep(WAIT);
        if lacks_primary(&config) {
            complain(format_args!("{}: waiting for one. `flotilla status` shows who answers", Error::NoPrimary));
        }
    };
    std::thread::Builder::new().name("quorum".into()).spawn(warn).map(drop)
}

/// Names the lack of a primary as the cause of a timeout, where it is. What is known of the outcome stays.
pub fn explain(mut error: anyhow::Error, config: &Config) -> anyhow::Error {
    if let Some(client::Error::NotApplied(cause) | client::Error::OutcomeUnknown(cause)) = error.downcast_mut()
        && *cause == Cause::Deadline
        && lacks_primary(config)
    {
        *cause = Cause::Server(Error::NoPrimary);
    }
    error
}
