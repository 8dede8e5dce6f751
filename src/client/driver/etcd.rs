//! Tells an etcd from a server that is only slow. An etcd takes the preface for the start of a line of HTTP, and waits.

use std::io;
use std::time::Duration;

use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// How long a server may leave the preface unanswered before it is asked.
pub(super) const SUSPICION: Duration = Duration::from_millis(300);
pub(super) const VERDICT: &str = "it is an etcd, which does not speak Flotilla's native protocol";
const PAGE_BYTES_MAX: u64 = 4 << 10;

/// Asks for the page of versions, on which a Flotilla names itself too.
pub(super) async fn is_etcd(mut socket: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<bool> {
    socket.write_all(b"GET /version HTTP/1.0\r\n\r\n").await?;
    socket.flush().await?;
    let mut page = String::new();
    socket.take(PAGE_BYTES_MAX).read_to_string(&mut page).await?;
    Ok(page.contains("\"etcdserver\"") && !page.contains("\"flotilla\""))
}
