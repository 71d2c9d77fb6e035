//! Fuzzes the parser that PARSER names. `scripts/fuzz` builds and runs it.
#![no_main]

use std::sync::LazyLock;

use runyard_parsers::{PROPERTIES, Property};

static CHOSEN: LazyLock<Property> = LazyLock::new(|| {
    let name = std::env::var("PARSER").unwrap_or_default();
    let found = PROPERTIES.into_iter().find(|(known, _)| *known == name);
    let Some((_, property)) = found else {
        panic!("PARSER is none of {:?}", PROPERTIES.map(|(known, _)| known));
    };
    property
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = CHOSEN(&mut arbitrary::Unstructured::new(bytes));
});
