//! The engine's shared vocabulary: positions in the order, places in a log, shards and time.

mod caller;
mod codec;
mod key_end;
mod log;
mod position;
mod shard;
mod time;

pub use caller::*;
pub use codec::*;
pub use key_end::*;
pub use log::*;
pub use position::*;
pub use shard::*;
pub use time::*;
