//! A join token as one string.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use prost::Message;

use crate::JoinToken;

impl JoinToken {
    pub fn to_text(&self) -> String {
        URL_SAFE_NO_PAD.encode(self.encode_to_vec())
    }

    pub fn from_text(text: &str) -> Option<Self> {
        let token = Self::decode(URL_SAFE_NO_PAD.decode(text.trim()).ok()?.as_slice()).ok()?;
        (!token.addresses.is_empty() && !token.secret.is_empty()).then_some(token)
    }
}
