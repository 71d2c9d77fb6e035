//! What Azure's VM sizes stand for.

use std::sync::LazyLock;

use runyard_proto::{Capacity, Size};

/// As much as the provider has.
pub const MACHINE: &str = "machine";
pub const MACHINE_WITHOUT_GPUS: &str = "machine_cpu";
pub const DEFAULT: &str = "Standard_DS3_v2";

pub const HINT: &str = "see `runyard compute list-sizes`, use `machine` for all that there is, or add it under [sizes] \
                        in the scheduler's config.toml";

const TABLE: &str = include_str!("../data/sizes.csv");

/// The GPU sizes, those whose names do not give their figures, and the most usual others.
pub static LISTED: LazyLock<Vec<Size>> =
    LazyLock::new(|| TABLE.lines().skip(1).filter_map(read_row).collect());

fn read_row(row: &str) -> Option<Size> {
    let [name, cpus, gib, gpus, model] = row.split(',').collect::<Vec<_>>()[..] else {
        return None;
    };
    let capacity = figures(cpus.parse().ok()?, gib.parse().ok()?, gpus.parse().ok()?);
    Some(Size {
        name: name.into(),
        capacity: Some(capacity),
        gpu_model: model.into(),
    })
}

fn figures(cpus: u32, gib: f64, gpus: u32) -> Capacity {
    Capacity {
        cpus: cpus.into(),
        memory: (gib * f64::from(1 << 30)) as u64,
        gpus,
    }
}

pub fn capacity(size: &str) -> Option<Capacity> {
    let size = size.to_lowercase();
    if size == MACHINE || size == MACHINE_WITHOUT_GPUS {
        return Some(Capacity {
            cpus: f64::MAX,
            memory: u64::MAX,
            gpus: if size == MACHINE { u32::MAX } else { 0 },
        });
    }
    let size = size.trim_end_matches("_promo");
    let listed = LISTED
        .iter()
        .find(|listed| listed.name.eq_ignore_ascii_case(size));
    match listed {
        Some(listed) => listed.capacity,
        None => from_name(size.strip_prefix("standard_")?),
    }
}

/// In newer sizes the number is the CPU count, and the family sets the memory for each CPU. In `E8-2s_v3`, only 2 of
/// the 8 CPUs are on.
fn from_name(size: &str) -> Option<Capacity> {
    let (shape, generation) = size.split_once("_v")?;
    let (family, rest) = shape.split_at_checked(1)?;
    let (counts, features) = rest.split_at(rest.find(char::is_alphabetic).unwrap_or(rest.len()));
    let gib_per_cpu = match (family, generation.parse::<u32>().ok()?) {
        ("d", 3..) | ("f", 6..) if features.contains('l') => 2.0,
        ("f", 6..) if features.contains('m') => 8.0,
        ("d", 3..) | ("f", 6..) => 4.0,
        ("e", 3..) | ("l", 2..) => 8.0,
        ("f", 2) => 2.0,
        _ => return None,
    };
    let (nominal, active) = counts.split_once('-').unwrap_or((counts, counts));
    let count = |text: &str| text.parse::<u32>().ok().filter(|count| *count > 0);
    let gib = f64::from(count(nominal)?) * gib_per_cpu;
    Some(figures(count(active)?, gib, 0))
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_resolve_in_any_letter_case() {
        let figures =
            |size| super::capacity(size).map(|size| (size.cpus, size.memory >> 30, size.gpus));
        assert_eq!(figures("STANDARD_DS3_v2"), Some((4.0, 14, 0)));
        assert_eq!(figures("standard_e16s_v3"), Some((16.0, 128, 0)));
        assert_eq!(figures("Standard_F2s_v2"), Some((2.0, 4, 0)));
        assert_eq!(figures("Standard_D48plds_v6"), Some((48.0, 96, 0)));
        assert_eq!(figures("Standard_E8-2as_v5"), Some((2.0, 64, 0)));
        assert_eq!(figures("Standard_NC4as_T4_v3"), Some((4.0, 28, 1)));
        assert_eq!(figures("Standard_ND96asr_v4"), Some((96.0, 900, 8)));
        assert_eq!(figures("Standard_Z9"), None);
    }

    #[test]
    fn every_row_of_the_table_is_read() {
        assert_eq!(super::LISTED.len(), super::TABLE.lines().count() - 1);
    }
}
