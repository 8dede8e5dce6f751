use crate::testing::sim::{run, sweep};

#[test]
fn a_thousand_seeds_pass_and_reach_every_rare_path() {
    let sweep = sweep(0..1000, 1);
    assert_eq!(sweep.failed, [], "replay one with `cargo run --features testing --example simulate SEED`");
    assert_eq!(sweep.coverage.unreached().collect::<Vec<_>>(), [], "\n{}", sweep.coverage);
}

#[test]
fn the_same_seed_gives_the_same_trace_and_another_does_not() {
    let reports: Vec<_> = (0..12).map(run).collect();
    assert_eq!(reports, (0..12).map(run).collect::<Vec<_>>());
    assert!(reports.windows(2).all(|pair| pair[0].trace != pair[1].trace));
}
