//! One order over many Raft groups: records, the sequencer and its frontier, the cut, and the receipts that make a
//! retried write apply once. The rules, with their reasons, are in `docs/architecture.md`.

mod answer;
mod cut;
mod notice;
mod overtaken;
mod receipts;
mod record;
mod sequencer;

pub use answer::{ANSWER_BYTES_MAX, Answer, Mark};
pub use cut::{Ledger, cut};
pub use notice::{Notice, Notices};
pub use overtaken::SavedOvertaken;
pub use receipts::{Earlier, Receipt, Receipts, SavedReceipts};
pub use record::{ArchivedCommand, ArchivedRecord, Command, Record};
pub use sequencer::{AtomicPosition, PositionCell, Sequencer};
