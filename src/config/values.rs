//! Numbers, sizes, durations and switches, in every spelling that etcd's flags and its YAML take.

use std::ops::RangeInclusive;
use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction};

/// The highest core number that the kernel's affinity calls take.
const CORE_MAX: usize = 1023;

/// A switch may be written `--flag`, `--flag=true` or `--flag=false`. Any other flag takes a negative number.
pub(super) fn as_go_takes_it(flag: Arg) -> Arg {
    if !matches!(flag.get_action(), ArgAction::SetTrue) {
        return flag.allow_negative_numbers(true).ignore_case(true);
    }
    flag.action(ArgAction::Set)
        .value_parser(BoolishValueParser::new())
        .value_name("BOOL")
        .num_args(0..=1)
        .require_equals(true)
        .default_value("false")
        .default_missing_value("true")
        .hide_default_value(true)
        .hide_possible_values(true)
}

/// As Go and YAML 1.1 write one: `1000`, `1_000`, `0x3e8`, `01750` or, as Helm renders it, `1e+03`.
fn whole_number(text: &str) -> Option<i128> {
    let text = text.trim().replace('_', "").to_ascii_lowercase();
    let (sign, digits) = text.strip_prefix('-').map_or((1, text.trim_start_matches('+')), |digits| (-1, digits));
    let prefixes = [("0x", 16), ("0b", 2), ("0o", 8), ("0", 8), ("", 10)];
    let exact =
        prefixes.iter().find_map(|(prefix, radix)| u64::from_str_radix(digits.strip_prefix(prefix)?, *radix).ok());
    let float = || text.parse::<f64>().ok().filter(|number| number.fract() == 0.0).map(|number| number as i128);
    exact.map(|number| sign * i128::from(number)).or_else(float)
}

pub(super) fn integer<T: TryFrom<i128>>(text: &str) -> Result<T, String> {
    whole_number(text).ok_or("it is not a whole number")?.try_into().or(Err("it is out of range".into()))
}

pub(super) fn integer_in(range: RangeInclusive<u32>) -> impl Fn(&str) -> Result<u32, String> + Clone {
    move |text| {
        let refusal = format!("expected a whole number from {} to {}", range.start(), range.end());
        integer(text).ok().filter(|number| range.contains(number)).ok_or(refusal)
    }
}

/// A number of bytes, or a size such as `8GiB`.
pub(super) fn size<T: TryFrom<i128>>(text: &str) -> Result<T, String> {
    let bytes = whole_number(text).or_else(|| text.trim().parse::<ByteSize>().ok().map(|size| size.0.into()));
    bytes.ok_or("it is not a size such as 1048576 or 8GiB")?.try_into().or(Err("it is out of range".into()))
}

/// A negative one is none, as it is to etcd.
pub(super) fn duration(text: &str) -> Result<Duration, String> {
    // Go takes a sign, `.5s`, and either of the letters that stand for micro.
    let unsigned = text.trim().trim_start_matches(['+', '-']).replace(['µ', 'μ'], "u");
    let padded = if unsigned.starts_with('.') { format!("0{unsigned}") } else { unsigned };
    match humantime::parse_duration(&padded) {
        Ok(_) if text.trim().starts_with('-') => Ok(Duration::ZERO),
        parsed => parsed.map_err(|error| format!("it is not a duration such as 5s or 1h30m: {error}")),
    }
}

pub fn core_range(text: &str) -> Result<RangeInclusive<usize>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last && last <= CORE_MAX => Ok(first..=last),
        _ => Err(format!("expected a core's number or a range such as 0-3, up to {CORE_MAX}")),
    }
}

/// False for a value that switches something off, or leaves it unset.
pub(super) fn asks_for_something(text: &str) -> bool {
    !["", "false", "f", "no", "n", "off", "0"].contains(&text.trim().to_ascii_lowercase().as_str())
}
