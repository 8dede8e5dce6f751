//! Results as one HTML page, which has no script and needs no network.

mod charts;
mod plot;
mod tables;

use std::path::Path;

use anyhow::Context;
use clap::ValueEnum;
use html_escape::encode_text;
use itertools::Itertools;
use plotters::style::RGBColor;

use crate::options::{ChartKind, Page, name_of};
use crate::results::Report;
use crate::tally::Tally;
use crate::terminal::harmless;

/// One result on the page.
struct Entry {
    name: String,
    colour: RGBColor,
    report: Report,
    tally: Tally,
}

impl Entry {
    fn new(report: Report, path: &Path, colour: RGBColor) -> anyhow::Result<Self> {
        let name = harmless(report.label.as_deref().unwrap_or(&path.file_stem().unwrap_or_default().to_string_lossy()));
        let tally = report.findings.run.summary.tally().with_context(|| format!("can't read {path:?}"))?;
        Ok(Self { name, colour, report, tally })
    }
}

pub fn write(page: &Page) -> anyhow::Result<()> {
    let entries =
        page.files.iter().zip(plot::COLOURS).map(|(path, colour)| Entry::new(Report::load(path)?, path, colour));
    let entries: Vec<_> = entries.try_collect()?;
    let text = match page.chart {
        None => html(page.title.as_deref().unwrap_or("Load test"), &entries)?,
        Some(kind) => {
            let chart = charts::chart(kind, &entries);
            let mut chart =
                chart.with_context(|| format!("these results have nothing for the chart {}", name_of(kind)))?;
            chart.title = page.title.as_ref().map_or(chart.title, harmless);
            chart.svg()?
        }
    };
    std::fs::write(&page.output, text).with_context(|| format!("can't write {:?}", page.output))
}

fn html(title: &str, entries: &[Entry]) -> anyhow::Result<String> {
    let charts = ChartKind::value_variants().iter().filter_map(|&kind| charts::chart(kind, entries));
    let charts: String = charts.map(|chart| chart.svg()).try_collect()?;
    Ok(format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
{style}</style>
<h1>{title}</h1>
<section>{figures}</section>
<div class="charts">
{charts}</div>
<h2>Settings</h2>
<section>{settings}</section>
</html>
"#,
        title = encode_text(title),
        style = include_str!("style.css"),
        figures = tables::figures(entries),
        settings = tables::settings(entries),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::results::tests::{report_of, run_of, tally_of};
    use crate::tally::Operation;

    fn page(title: &str, report: Report) -> String {
        html(title, &[Entry::new(report, Path::new("a.json"), plot::COLOURS[0]).unwrap()]).unwrap()
    }

    #[test]
    fn users_text_stays_text() {
        let text = || "</svg><script>".to_owned();
        let mut report = report_of(run_of(&[tally_of(&[(Operation::Put, 5000); 3])]));
        (report.label, report.findings.failure, report.origin.server_version) = [(); 3].map(|()| Some(text())).into();
        report.findings.run.summary.incidents.first_error = Some(text());
        report.origin.settings.insert(text(), text());
        report.origin.host = text();
        let page = page(&text(), report);
        assert!(page.contains("&lt;script&gt;") && !page.contains("<script"));
        assert_eq!(page.matches("<svg").count(), page.matches("</svg>").count());
    }

    #[test]
    fn a_stall_that_ends_in_a_short_last_interval_is_charted() {
        let mut late = tally_of(&[(Operation::Put, 900_000_000)]);
        late.incidents.stall_max_us = 900_000.0;
        let mut run = run_of(&[tally_of(&[(Operation::Put, 5000)]), late]);
        run.timeline.intervals[1].summary.seconds = 0.1;
        let entries = [Entry::new(report_of(run), Path::new("a.json"), plot::COLOURS[0]).unwrap()];
        let points = |kind| charts::chart(kind, &entries).unwrap().lines.remove(0).points;
        assert_eq!(points(ChartKind::Stalls), [(1.1, 900_000.0)]);
        assert_eq!([ChartKind::Latency, ChartKind::Throughput].map(|kind| points(kind).len()), [2, 1]);
    }

    #[test]
    fn a_run_with_no_success_or_with_absurd_figures_still_has_a_page() {
        assert!(page("", report_of(run_of(&[Tally::default()]))).contains("Throughput over time"));
        for figure in [-1.0, 1e300] {
            let mut run = run_of(&[tally_of(&[(Operation::Put, 5000)])]);
            let summary = &mut run.timeline.intervals[0].summary;
            (summary.seconds, summary.ops_per_s, summary.latencies.p99_us) = (figure, figure, figure);
            run.primary_changes_at_seconds = vec![figure];
            assert!(page("", report_of(run)).contains("new primary"));
        }
    }
}
