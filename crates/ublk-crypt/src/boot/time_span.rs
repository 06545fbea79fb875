//! Time spans, as in systemd.time(7).

use std::time::Duration;

const SECOND: u64 = 1_000_000;
const DAY: u64 = 86_400 * SECOND;
const YEAR: u64 = 365 * DAY + DAY / 4;

/// The microseconds in a unit.
fn scale(unit: &str) -> Option<u64> {
    Some(match unit {
        "usec" | "us" | "\u{b5}s" | "\u{3bc}s" => 1,
        "msec" | "ms" => 1000,
        "seconds" | "second" | "sec" | "s" | "" => SECOND,
        "minutes" | "minute" | "min" | "m" => 60 * SECOND,
        "hours" | "hour" | "hr" | "h" => 3600 * SECOND,
        "days" | "day" | "d" => DAY,
        "weeks" | "week" | "w" => 7 * DAY,
        "months" | "month" | "M" => YEAR / 12,
        "years" | "year" | "y" => YEAR,
        _ => return None,
    })
}

/// Zero and `infinity` both mean no limit, which is `Duration::MAX`.
pub(super) fn parse_timeout(text: &str) -> Option<Duration> {
    let mut rest = Some(text.trim()).filter(|text| !text.is_empty())?;
    if rest == "infinity" {
        return Some(Duration::MAX);
    }
    let mut total = 0u64;
    while !rest.is_empty() {
        let number = take(&mut rest, |next| next.is_ascii_digit() || next == '.');
        let scale = scale(take(&mut rest, char::is_alphabetic))?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, "0"));
        let whole: u64 = if number.starts_with('.') { 0 } else { whole.parse().ok()? };
        let digits = fraction.get(..18).unwrap_or(fraction);
        let part =
            digits.parse::<u128>().ok()? * u128::from(scale) / 10u128.pow(digits.len() as u32);
        total = total.checked_add(whole.checked_mul(scale)?)?.checked_add(part as u64)?;
    }
    Some(if total == 0 { Duration::MAX } else { Duration::from_micros(total) })
}

/// For a unit file or one of systemd's programs.
pub(super) fn format_timeout(timeout: Duration) -> String {
    match timeout {
        Duration::MAX => "infinity".into(),
        _ => format!("{}us", timeout.as_micros().max(1)),
    }
}

/// Takes the leading characters that are `wanted`, and the spaces after them.
fn take<'a>(text: &mut &'a str, wanted: impl Fn(char) -> bool) -> &'a str {
    let (taken, rest) = text.split_at(text.find(|next| !wanted(next)).unwrap_or(text.len()));
    *text = rest.trim_start();
    taken
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_are_sums_of_numbers_with_units() {
        for (text, millis) in [
            ("90", 90_000),
            ("1min30s", 90_000),
            ("1m 30", 90_000),
            ("1.5min", 90_000),
            (".5s", 500),
            ("2h500ms", 7_200_500),
            ("1M", 2_629_800_000),
        ] {
            assert_eq!(parse_timeout(text), Some(Duration::from_millis(millis)), "{text}");
        }
        for text in ["0", "0s", "infinity"] {
            assert_eq!(parse_timeout(text), Some(Duration::MAX), "{text}");
        }
        for text in ["", "soon", "-1", "1.", "1.2.3", "s", "1x", "1,5", "999999999999y"] {
            assert_eq!(parse_timeout(text), None, "{text}");
        }
    }
}
