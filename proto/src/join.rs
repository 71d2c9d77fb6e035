//! A join token as one string.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use prost::Message;

use crate::JoinToken;

impl JoinToken {
    pub fn to_text(&self) -> String {
        URL_SAFE_NO_PAD.encode(self.encode_to_vec())
    }

    pub fn decode_text(text: &str) -> Option<Self> {
        let bytes = URL_SAFE_NO_PAD.decode(text.trim()).ok()?;
        Self::decode(bytes.as_slice()).ok()
    }

    /// `None` also for a token that was cut short in copying.
    pub fn from_text(text: &str) -> Option<Self> {
        let token = Self::decode_text(text)?;
        let is_complete = !token.addresses.is_empty()
            && !token.secret.is_empty()
            && !token.fingerprint.is_empty();
        is_complete.then_some(token)
    }
}
