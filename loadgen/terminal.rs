//! Text for people.

use std::fmt::Display;
use std::io::Write;

/// Text that can't drive a terminal, whatever a server or a file put in it.
pub fn harmless(text: impl Display) -> String {
    let escaped = |each: char| if each.is_control() { each.escape_default().to_string() } else { each.into() };
    text.to_string().chars().map(escaped).collect()
}

/// A line on standard error. If that is closed, the run goes on.
pub fn say(line: impl Display) {
    drop(writeln!(std::io::stderr(), "{}", harmless(line)));
}

/// To three digits, in the largest of `units` that is no more than the value.
fn scaled(value: f64, units: [(f64, &str); 3]) -> String {
    // What would round up to 1000 takes the next unit.
    let (size, unit) = units.into_iter().find(|&(size, _)| value >= size * 0.9995).unwrap_or(units[2]);
    let value = value / size;
    let decimals = [99.95, 9.995].into_iter().position(|least| value >= least).unwrap_or(2);
    let digits = format!("{value:.decimals$}");
    format!("{}{unit}", if decimals > 0 { digits.trim_end_matches('0').trim_end_matches('.') } else { &digits })
}

pub fn time(microseconds: f64) -> String {
    scaled(microseconds, [(1e6, " s"), (1e3, " ms"), (1.0, " µs")])
}

pub fn rate(per_second: f64) -> String {
    scaled(per_second, [(1e6, "M/s"), (1e3, "k/s"), (1.0, "/s")])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_servers_text_cannot_drive_the_terminal() {
        assert_eq!(harmless("a\x1b[2J\n'b'"), "a\\u{1b}[2J\\n'b'");
    }

    #[test]
    fn quantities_have_three_digits_and_a_unit() {
        assert_eq!([0.0, 0.25, 100.0, 999.9, 12_340.0].map(time), ["0 µs", "0.25 µs", "100 µs", "1 ms", "12.3 ms"]);
        assert_eq!([10.0, 200_000.0, 1_234_567.0].map(rate), ["10/s", "200k/s", "1.23M/s"]);
    }
}
