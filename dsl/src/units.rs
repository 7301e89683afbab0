//! Sizes, durations and whole numbers, as people write them.

use crate::names::quote;

const DAY: u64 = 24 * 3600;

/// A spreadsheet writes larger numbers with an exponent only after rounding them.
const LARGEST_WITH_EXPONENT: f64 = 1e6;

/// Splits the leading number from what follows it. It may have a decimal point or comma, and an exponent.
fn leading_number(text: &str) -> Option<(f64, &str)> {
    let mut end = digits_and_marks(text).len();
    if let Some(exponent) = text[end..].strip_prefix(['e', 'E']) {
        let digits = exponent.strip_prefix(['+', '-']).unwrap_or(exponent);
        let rest = digits.trim_start_matches(|c: char| c.is_ascii_digit());
        if rest.len() < digits.len() {
            end = text.len() - rest.len();
        }
    }
    Some((
        text[..end].replace(',', ".").parse().ok()?,
        text[end..].trim_start(),
    ))
}

fn digits_and_marks(text: &str) -> &str {
    text.split(|c: char| !c.is_ascii_digit() && c != '.' && c != ',')
        .next()
        .unwrap_or_default()
}

/// Refuses a number in which `mark` could set thousands apart as well as begin a fraction.
fn check_mark(text: &str, mark: char) -> Result<(), String> {
    for number in text.split(|c: char| !c.is_ascii_digit() && c != '.' && c != ',') {
        let Some((whole, rest)) = number.split_once(mark) else {
            continue;
        };
        let group = rest.split(['.', ',']).next().unwrap_or_default();
        let has_exponent = text.to_ascii_uppercase().contains(&format!("{number}E"));
        if (1..=3).contains(&whole.len())
            && !whole.starts_with('0')
            && group.len() == 3
            && !has_exponent
        {
            return Err(format!(
                "the `{mark}` in {} may set thousands apart or begin a fraction: write {whole}{group}, or give the \
                 fraction another number of digits",
                quote(text)
            ));
        }
    }
    Ok(())
}

/// For text from a dataset whose fractions may follow a comma.
pub(crate) fn check_points(text: &str) -> Result<(), String> {
    check_mark(text, '.')
}

/// Any number, or `None` for other text.
pub(crate) fn parse_number(text: &str) -> Result<Option<f64>, String> {
    let text = text.trim();
    let (sign, digits) = match text.strip_prefix('-') {
        Some(digits) => (-1.0, digits),
        None => (1.0, text.strip_prefix('+').unwrap_or(text)),
    };
    check_mark(text, ',')?;
    Ok(match leading_number(digits) {
        Some((number, "")) => Some(sign * number),
        _ => None,
    })
}

/// A size in MiB, rounded up. As in Docker, `MB`, `M` and `MiB` are all 1024 × 1024 bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let refuse = |why: &str| Err(format!("{} is not a size: {why}", quote(text)));
    let usage = "write a number and a unit, such as \"512MiB\" or \"2GiB\"";
    check_mark(text, ',')?;
    let Some((number, unit)) = leading_number(text.trim()) else {
        return refuse(usage);
    };
    let scale = match unit.to_ascii_lowercase().as_str() {
        "" => {
            return refuse(&format!(
                "it needs a unit, as in \"{number}MiB\" or \"{number}GiB\""
            ));
        }
        "b" => 1.0 / (1024.0 * 1024.0),
        "k" | "kb" | "ki" | "kib" => 1.0 / 1024.0,
        "m" | "mb" | "mi" | "mib" => 1.0,
        "g" | "gb" | "gi" | "gib" => 1024.0,
        "t" | "tb" | "ti" | "tib" => 1024.0 * 1024.0,
        _ => return refuse(usage),
    };
    match number * scale {
        mib if mib < 1.0 => refuse("the least is 1MiB"),
        mib if mib > 64.0 * 1024.0 * 1024.0 => refuse("the most is 64TiB"),
        mib => Ok(mib.ceil() as u64),
    }
}

/// Seconds, rounded up, from the likes of `90`, `90s`, `10 min`, `1.5h` and `1h30m`.
pub fn parse_duration(text: &str) -> Result<u64, String> {
    let refuse = |why: &str| Err(format!("{} is not a duration: {why}", quote(text)));
    let usage = "write a number and a unit, such as \"90s\", \"10m\", \"1h30m\" or \"2d\"";
    check_mark(text, ',')?;
    let mut rest = text.trim();
    let mut seconds = 0.0;
    loop {
        let Some((number, after)) = leading_number(rest) else {
            return refuse(usage);
        };
        let (unit, after) = after.split_at(
            after
                .find(|c: char| !c.is_ascii_alphabetic())
                .unwrap_or(after.len()),
        );
        seconds += number
            * match unit.to_ascii_lowercase().as_str() {
                "" if after.is_empty() && rest == text.trim() => 1.0,
                "ms" => 0.001,
                "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
                "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
                "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
                "d" | "day" | "days" => DAY as f64,
                _ => return refuse(usage),
            };
        rest = after.trim_start();
        if rest.is_empty() {
            break;
        }
    }
    // Rounding to milliseconds first keeps "1.1h" from gaining a second.
    match ((seconds * 1000.0).round() / 1000.0).ceil() as u64 {
        0 => refuse("it must be more than zero"),
        seconds if seconds > 365 * DAY => refuse("the most is 365 days"),
        seconds => Ok(seconds),
    }
}

/// Spreadsheets and data frames write whole numbers as `2.0`, `2,0` and `2.00E+00`.
pub(crate) fn parse_whole(text: &str) -> Result<Option<u64>, String> {
    check_mark(text, ',')?;
    let text = text.trim();
    if text.contains(['e', 'E']) {
        let number = leading_number(text)
            .filter(|(_, rest)| rest.is_empty())
            .map(|(number, _)| number);
        let whole =
            number.filter(|number| number.fract() == 0.0 && *number <= LARGEST_WITH_EXPONENT);
        return Ok(whole.map(|number| number as u64));
    }
    let (whole, fraction) = text.split_once(['.', ',']).unwrap_or((text, ""));
    Ok(whole
        .parse()
        .ok()
        .filter(|_| fraction.bytes().all(|digit| digit == b'0')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for (text, mib) in [
            ("512MiB", 512),
            ("512 MB", 512),
            ("2g", 2048),
            ("1.5Gi", 1536),
            (" 2048kb ", 2),
        ] {
            assert_eq!(parse_size(text), Ok(mib), "{text}");
        }
        for text in [
            "", "512", "-1g", "1,500g", "0MiB", "1e9g", "lots", "99999TiB",
        ] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations() {
        for (text, seconds) in [
            ("90", 90),
            ("10 min", 600),
            ("1.1h", 3960),
            ("1h 30m", 5400),
            ("500ms", 1),
        ] {
            assert_eq!(parse_duration(text), Ok(seconds), "{text}");
        }
        for text in ["", "0s", "1h30", "-5m", "10 parsecs", "400d", "1:30"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
