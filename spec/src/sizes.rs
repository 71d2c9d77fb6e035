//! What Azure's VM sizes stand for.

use runyard_proto::Capacity;

/// As much as the provider has.
pub const MACHINE: &str = "machine";
pub const MACHINE_WITHOUT_GPUS: &str = "machine_cpu";
pub const DEFAULT: &str = "Standard_DS3_v2";

/// Sizes whose names do not give their figures: CPUs, GiB of memory and GPUs.
const TABLE: &[(&str, u32, f64, u32)] = &[
    ("d1_v2", 1, 3.5, 0),
    ("d2_v2", 2, 7.0, 0),
    ("d3_v2", 4, 14.0, 0),
    ("d4_v2", 8, 28.0, 0),
    ("d5_v2", 16, 56.0, 0),
    ("d11_v2", 2, 14.0, 0),
    ("d12_v2", 4, 28.0, 0),
    ("d13_v2", 8, 56.0, 0),
    ("d14_v2", 16, 112.0, 0),
    ("nc6", 6, 56.0, 1),
    ("nc12", 12, 112.0, 2),
    ("nc24", 24, 224.0, 4),
    ("nc6s_v3", 6, 112.0, 1),
    ("nc12s_v3", 12, 224.0, 2),
    ("nc24s_v3", 24, 448.0, 4),
    ("nc4as_t4_v3", 4, 28.0, 1),
    ("nc8as_t4_v3", 8, 56.0, 1),
    ("nc16as_t4_v3", 16, 110.0, 1),
    ("nc64as_t4_v3", 64, 440.0, 4),
    ("nc24ads_a100_v4", 24, 220.0, 1),
    ("nc48ads_a100_v4", 48, 440.0, 2),
    ("nc96ads_a100_v4", 96, 880.0, 4),
];

pub const HINT: &str =
    "use a D, E, F or NC size such as Standard_DS3_v2 or Standard_NC6s_v3, or `machine` for all that there is";

pub fn capacity(size: &str) -> Option<Capacity> {
    let size = size.to_lowercase();
    if size == MACHINE || size == MACHINE_WITHOUT_GPUS {
        return Some(Capacity { cpus: f64::MAX, memory: u64::MAX, gpus: if size == MACHINE { u32::MAX } else { 0 } });
    }
    let size = size.strip_prefix("standard_")?;
    // The DS sizes differ from the D sizes only in their disks.
    let size = size.strip_prefix("ds").map_or(size.into(), |rest| format!("d{rest}"));
    let listed = TABLE.iter().find(|(name, ..)| *name == size).map(|&(_, cpus, gib, gpus)| (cpus, gib, gpus));
    let (cpus, gib, gpus) = listed.or_else(|| from_name(&size))?;
    Some(Capacity { cpus: cpus.into(), memory: (gib * f64::from(1 << 30)) as u64, gpus })
}

/// In newer sizes the number is the CPU count, and the family sets the memory for each CPU.
fn from_name(size: &str) -> Option<(u32, f64, u32)> {
    let (shape, generation) = size.split_once("_v")?;
    let gib_per_cpu = match (shape.chars().next()?, generation.parse::<u32>().ok()?) {
        ('d', 3..) => 4.0,
        ('e', 3..) => 8.0,
        ('f', 2) => 2.0,
        _ => return None,
    };
    let cpus: u32 = shape[1..].trim_end_matches(char::is_alphabetic).parse().ok().filter(|cpus| *cpus > 0)?;
    Some((cpus, f64::from(cpus) * gib_per_cpu, 0))
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_resolve_in_any_letter_case() {
        let figures = |size| super::capacity(size).map(|size| (size.cpus, size.memory >> 30, size.gpus));
        assert_eq!(figures("STANDARD_DS3_v2"), Some((4.0, 14, 0)));
        assert_eq!(figures("standard_e16s_v3"), Some((16.0, 128, 0)));
        assert_eq!(figures("Standard_F2s_v2"), Some((2.0, 4, 0)));
        assert_eq!(figures("Standard_NC4as_T4_v3"), Some((4.0, 28, 1)));
        assert_eq!(figures("Standard_Z9"), None);
    }
}
