//! What must hold of each parser, whatever bytes its input is made from. The tests give seeded bytes, and the fuzzer its own.
#![allow(clippy::unwrap_used)]

mod cron;
mod expressions;
mod filters;
mod paths;
mod quoting;

use arbitrary::{Result, Unstructured};

/// Panics if the property does not hold.
pub type Property = fn(&mut Unstructured) -> Result<()>;

pub const PROPERTIES: [(&str, Property); 5] = [
    ("cron", cron::holds),
    ("expressions", expressions::holds),
    ("filters", filters::holds),
    ("paths", paths::holds),
    ("quoting", quoting::holds),
];

/// Mostly a syntax's own `tokens`, which `¦` separates, with a few characters of any kind.
fn random_text(random: &mut Unstructured, tokens: &str, max_tokens: usize) -> Result<String> {
    let tokens: Vec<_> = tokens.split('¦').collect();
    let mut text = String::new();
    for _ in 0..random.int_in_range(0..=max_tokens)? {
        match random.int_in_range(0..=15)? {
            0 => text.push(random.arbitrary()?),
            1 => text.push(random.int_in_range(0..=127u8)?.into()),
            _ => text += random.choose(&tokens)?,
        }
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn every_property_holds_for_seeded_inputs() {
        for (name, property) in PROPERTIES {
            for seed in 0..2000 {
                let mut bytes = [0; 512];
                StdRng::seed_from_u64(seed).fill_bytes(&mut bytes);
                let held = std::panic::catch_unwind(|| property(&mut Unstructured::new(&bytes)));
                assert!(matches!(held, Ok(Ok(()))), "{name} with the seed {seed}");
            }
        }
    }
}
