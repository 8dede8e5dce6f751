//! Numbers as people write them.

use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytesize::ByteSize;

const VALUE_BYTES_MAX: u64 = 64 << 20;
const DURATION_MAX: Duration = Duration::from_secs(30 * 24 * 3600);
pub const RATES: RangeInclusive<usize> = 1..=100_000_000;

/// Reads `250`, `10k` or `1.5M`.
pub fn count(range: RangeInclusive<usize>) -> impl Fn(&str) -> Result<usize, String> + Clone {
    move |text| {
        let exponents = [(['k', 'K'], 3), (['m', 'M'], 6), (['g', 'G'], 9)];
        let scaled = exponents.into_iter().find_map(|(unit, exponent)| Some((text.strip_suffix(unit)?, exponent)));
        let (digits, exponent) = scaled.unwrap_or((text, 0));
        // Parsing the exponent rounds once, so 1.1k is whole.
        let number = format!("{digits}e{exponent}").parse::<f64>().ok();
        let whole = number.filter(|number| number.fract() == 0.0 && *number >= 0.0).map(|number| number as usize);
        whole.filter(|whole| range.contains(whole)).ok_or_else(|| {
            format!("expected a whole number from {} to {}, such as 50 or 10k", range.start(), range.end())
        })
    }
}

pub fn size(text: &str) -> Result<u64, String> {
    text.parse().map(|ByteSize(bytes)| bytes).map_err(|_| "expected a size such as 256, 1KiB or 2GB".into())
}

/// Reads `256` or `100-4KiB`.
pub fn value_sizes(text: &str) -> Result<RangeInclusive<usize>, String> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    match (size(least), size(most)) {
        (Ok(least), Ok(most)) if least <= most && most <= VALUE_BYTES_MAX => Ok(least as usize..=most as usize),
        _ => Err(format!("expected a size or a range such as 100-4KiB, up to {}", ByteSize(VALUE_BYTES_MAX))),
    }
}

pub fn duration_or_zero(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if duration <= DURATION_MAX { Ok(duration) } else { Err("it can be at most 30 days".into()) }
}

pub fn duration(text: &str) -> Result<Duration, String> {
    Some(duration_or_zero(text)?).filter(|duration| !duration.is_zero()).ok_or_else(|| "it must be above zero".into())
}

/// Reads a time in UTC, or the seconds since 1970.
pub fn moment(text: &str) -> Result<SystemTime, String> {
    let since_epoch = text.parse().ok().map(|seconds: u32| UNIX_EPOCH + Duration::from_secs(seconds.into()));
    let moment = since_epoch.or_else(|| humantime::parse_rfc3339_weak(text).ok());
    let moment = moment.ok_or("expected a time such as 2030-01-31T12:00:00Z, or the seconds since 1970")?;
    if moment <= SystemTime::now() + DURATION_MAX { Ok(moment) } else { Err("it is over 30 days away".into()) }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rate {
    PerSecond(usize),
    /// Of the rate that a closed loop reaches.
    Percent(usize),
}

pub fn rate(text: &str) -> Result<Rate, String> {
    match text.strip_suffix('%') {
        Some(percent) => count(1..=1000)(percent).map(Rate::Percent),
        None => count(RATES)(text).map(Rate::PerSecond),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_take_units_and_must_be_whole_and_in_range() {
        let count = |text| count(0..=2_000_000)(text).ok();
        assert_eq!(["7", "10k", "1.1k", "1.5M"].map(count), [7, 10_000, 1100, 1_500_000].map(Some));
        assert_eq!(["", "k", "1.5", "-1", "3M", "nan", "inf", "1e3", "10KiB"].map(count), [None; 9]);
    }

    #[test]
    fn a_value_size_is_one_size_or_a_range() {
        assert_eq!(["256", "1KiB", "100-4kB"].map(value_sizes), [256..=256, 1024..=1024, 100..=4000].map(Ok));
        assert!(["", "-1", "2-1", "65MiB", "1-2-3"].into_iter().all(|text| value_sizes(text).is_err()));
    }
}
