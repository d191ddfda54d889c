//! Sizes and durations as people type them.

use std::time::Duration;

/// Splits `1.5 GiB` into 1.5 and `gib`.
fn number_and_unit(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let (number, unit) = text.split_at(
        text.find(|character| !matches!(character, '0'..='9' | '.'))
            .unwrap_or(text.len()),
    );
    Some((number.parse().ok()?, unit.trim_start().to_ascii_lowercase()))
}

/// Bytes. Every unit is a power of 1024, and there must be one: `512` could mean bytes or MiB.
pub fn size(text: &str) -> Result<u64, String> {
    let parse = || {
        let (number, unit) = number_and_unit(text)?;
        let shift = match unit.as_str() {
            "b" => 0,
            "k" | "kb" | "kib" => 10,
            "m" | "mb" | "mib" => 20,
            "g" | "gb" | "gib" => 30,
            "t" | "tb" | "tib" => 40,
            _ => return None,
        };
        Some((number * (1u64 << shift) as f64) as u64)
    };
    parse().ok_or_else(|| "give a number and a unit, such as 512M or 2G".into())
}

/// A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let parse = || {
        let (number, unit) = number_and_unit(text)?;
        let seconds = match unit.as_str() {
            "ms" => 0.001,
            "" | "s" | "sec" => 1.0,
            "m" | "min" => 60.0,
            "h" => 3600.0,
            _ => return None,
        };
        Duration::try_from_secs_f64(number * seconds)
            .ok()
            .filter(|time| !time.is_zero())
    };
    parse().ok_or_else(|| "give a time above zero, such as 500ms, 30s, 5m or 1h".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_however_they_are_spelt() {
        for text in ["1536M", "1536mb", "1.5G", " 1.5 GiB ", "1572864K"] {
            assert_eq!(size(text), Ok(1536 << 20), "{text}");
        }
        for text in ["", "512", "G", "-1G", "1,5G", "1.2.3M", "1e3M", "2X"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_take_a_unit_or_mean_seconds() {
        for text in ["90", "90s", "1.5m", "90000ms", "90 S"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["", "0", "-1s", "1m30s", "soon", &"9".repeat(400)] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
