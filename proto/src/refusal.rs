//! A gRPC error that also says what to do about it.

use runyard_text as text;
use tonic::{Code, Status, metadata::MetadataValue};

const HINT_KEY: &str = "runyard-hint-bin";

/// Trailers that are too long break the connection, and messages quote what the caller sent.
const MAX_CHARACTERS: usize = 800;

pub fn refuse(code: Code, message: impl AsRef<str>, hint: impl AsRef<str>) -> Status {
    let mut status = Status::new(code, text::shorten(message.as_ref(), MAX_CHARACTERS));
    if !hint.as_ref().is_empty() {
        let hint = text::shorten(hint.as_ref(), MAX_CHARACTERS);
        status
            .metadata_mut()
            .insert_bin(HINT_KEY, MetadataValue::from_bytes(hint.as_bytes()));
    }
    status
}

pub fn hint(status: &Status) -> Option<String> {
    let bytes = status.metadata().get_bin(HINT_KEY)?.to_bytes().ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
