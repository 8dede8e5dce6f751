//! Letting clients move to other members before this one refuses their calls.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::waiting::Waiters;
use super::{Service, Wait};

/// A client that takes longer to hear that the node is stopping, and to finish its calls, holds nobody up.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const DRAIN_CHECK_INTERVAL: Duration = Duration::from_millis(5);

/// While a connection has one, a stopping node goes on serving. The clones are counted over all cores.
#[derive(Clone, Default)]
pub struct StopDelay(Arc<()>);

/// Whether one core has been told to stop.
#[derive(Default)]
pub(super) struct Stopping(Rc<Waiters<bool>>);

impl Service {
    /// Ready once the node has been told to stop.
    pub fn stopping(&self) -> Wait<bool> {
        self.stopping.0.until(true)
    }

    pub fn delay_stop(&self) -> StopDelay {
        self.shared.stop_delay.clone()
    }

    /// Tells this core's connections, and waits for those of all cores.
    pub async fn drain_clients(&self) {
        self.stopping.0.advance(true);
        let deadline = self.now() + DRAIN_TIMEOUT;
        while Arc::strong_count(&self.shared.stop_delay.0) > 1 && self.now() < deadline {
            self.sleep(DRAIN_CHECK_INTERVAL).await;
        }
    }
}
