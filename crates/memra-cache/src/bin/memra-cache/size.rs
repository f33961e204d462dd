//! Sizes and counts as people write them.

const BINARY_UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

/// Reads `4096`, `64MiB`, `1.5 GiB` or `2GB`. A bare `K`, `M`, `G` or `T` is binary.
pub(crate) fn parse(text: &str) -> Result<u64, String> {
    let refusal = || format!("`{text}` is not a size such as 4096, 64MiB or 1.5GB");
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower
        .split_at(lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len()));
    let unit = unit.trim_start();
    let power =
        unit.chars().next().and_then(|first| "kmgtp".find(first)).map_or(0, |place| place + 1);
    let base: f64 = match (power, &unit[power.min(1)..]) {
        (0, "" | "b") | (1.., "" | "i" | "ib") => 1024.0,
        (1.., "b") => 1000.0,
        _ => return Err(refusal()),
    };
    let bytes = number.parse::<f64>().map_err(|_| refusal())? * base.powi(power as i32);
    if bytes > (1u64 << 53) as f64 {
        return Err(format!("`{text}` is over the limit of 8 PiB"));
    }
    Ok(bytes as u64)
}

pub(crate) fn bytes(bytes: u64) -> String {
    let (number, unit) = in_largest_unit(bytes);
    format!("{} {unit}", format!("{number:.1}").trim_end_matches(".0"))
}

/// A size to buy, which is rounded up to three digits.
pub(crate) fn at_least(bytes: u64) -> String {
    let (number, unit) = in_largest_unit(bytes);
    let scale = [100.0, 10.0].into_iter().find(|scale| number * scale < 1000.0).unwrap_or(1.0);
    format!("{} {unit}", (number * scale).ceil() / scale)
}

fn in_largest_unit(bytes: u64) -> (f64, &'static str) {
    let power = (bytes.max(1).ilog2() as usize / 10).min(BINARY_UNITS.len() - 1);
    (bytes as f64 / (1u64 << (10 * power)) as f64, BINARY_UNITS[power])
}

pub(crate) fn count(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_they_are_written() {
        for (text, size) in [
            ("0", 0),
            ("7b", 7),
            ("64MiB", 64 << 20),
            (" 1.5 gib", 3 << 29),
            ("2GB", 2_000_000_000),
            ("4k", 4096),
        ] {
            assert_eq!(parse(text), Ok(size), "{text}");
        }
        for text in ["", "MiB", "-1", "1,5GiB", "1.2.3", "12 pages", "9999PiB", "1e9", "1é"] {
            assert!(parse(text).unwrap_err().contains(text));
        }
        assert_eq!([0, 1536, 64 << 20].map(bytes), ["0 B", "1.5 KiB", "64 MiB"]);
    }

    #[test]
    fn a_size_to_buy_is_never_rounded_down() {
        let sizes = [0, 1025, 10 << 20, (10 << 20) + 1, (500 << 30) + 1].map(at_least);
        assert_eq!(sizes, ["0 B", "1.01 KiB", "10 MiB", "10.1 MiB", "501 GiB"]);
    }
}
