//! Prints the table of what cores share for each request. `bench/counts` puts it in docs/performance.md.

use std::time::Duration;

use flotilla::testing::counts::{Counts, Work, count};

/// In virtual time.
const DURATION: Duration = Duration::from_millis(25);

fn main() {
    println!("| Work | Executors | Locks | Atomic writes | Atomic reads | Wake-ups | Peer messages | Disk writes |");
    println!("{}|", "| --- ".repeat(8));
    for (title, work, is_watched) in [
        ("put, routed", Work::RoutedPuts, false),
        ("put, routed, watched", Work::RoutedPuts, true),
        ("linearizable get, routed", Work::RoutedGets, false),
        ("put, not routed", Work::UnroutedPuts, false),
        ("put, not routed, watched", Work::UnroutedPuts, true),
    ] {
        for cores in [1, 2, 4, 16] {
            let Counts { requests, locks, atomic_writes, atomic_reads, wake_ups, peer_messages, disk_writes, .. } =
                count(work, cores, is_watched, DURATION);
            let cells = [locks, atomic_writes, atomic_reads, wake_ups, peer_messages, disk_writes]
                .map(|total| format!("{:.1}", 1000.0 * total as f64 / requests as f64));
            println!("| {} | {cores} | {} |", if cores == 1 { title } else { "" }, cells.join(" | "));
        }
    }
}
