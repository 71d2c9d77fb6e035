//! Names for runs and logged models that were given none.

use rand::seq::IndexedRandom;

/// In the form that Azure uses.
pub(crate) fn generate_name() -> String {
    const ADJECTIVES: &str = "amber bold brisk calm clever eager gentle keen lucid mellow nimble patient quiet steady sunny tidy";
    const NOUNS: &str = "anchor basil cedar comet delta ember fjord harbor kite lantern maple otter pebble quartz river willow";
    let mut random = rand::rng();
    let mut word = |words: &'static str| {
        words
            .split(' ')
            .collect::<Vec<_>>()
            .choose(&mut random)
            .copied()
            .unwrap_or_default()
    };
    format!("{}_{}_{}", word(ADJECTIVES), word(NOUNS), name_suffix())
}

/// The suffix has no vowels, so that it spells nothing.
pub(crate) fn name_suffix() -> String {
    let letter = |_| {
        b"bcdfghjklmnpqrstvwxyz0123456789"
            .choose(&mut rand::rng())
            .map(|byte| char::from(*byte))
    };
    (0..10).filter_map(letter).collect()
}
