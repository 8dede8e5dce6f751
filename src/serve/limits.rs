//! What clients may ask of a node.

use std::sync::Arc;
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct ServeLimits {
    pub request_bytes_max: usize,
    pub streams_per_connection_max: u32,
    pub bcrypt_cost: u32,
    /// Present if a login gives a JWT.
    pub jwt: Option<Arc<super::Jwt>>,
    /// A request that takes longer is logged.
    pub slow_request: Duration,
    pub http: HttpAccess,
}

/// Who may use plain HTTP, which a web page can make its visitor's browser send.
#[derive(Clone, Debug, Default)]
pub struct HttpAccess {
    pub is_gateway_off: bool,
    /// The origins whose pages may read the answers. `*` is any.
    pub origins: Vec<String>,
    /// If not empty, a request without TLS must name one of these hosts. `*` is any.
    pub hosts: Vec<String>,
}

impl Default for ServeLimits {
    fn default() -> Self {
        Self {
            request_bytes_max: 1536 << 10,
            streams_per_connection_max: 10_000,
            bcrypt_cost: 10,
            jwt: None,
            slow_request: Duration::from_millis(300),
            http: HttpAccess::default(),
        }
    }
}
