//! What a scalar means under YAML 1.1, which Azure ML's parser follows.

#[derive(Clone, Debug)]
pub(crate) struct Scalar {
    pub text: String,
    /// Neither quoted, nor a block, nor tagged as a string.
    pub plain: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ScalarType {
    Null,
    Boolean(bool),
    /// Numbers and dates too, since they are passed on as typed.
    Text,
}

impl Scalar {
    pub fn plain(text: &str) -> Self {
        Self {
            text: text.into(),
            plain: true,
        }
    }

    pub fn r#type(&self) -> ScalarType {
        match self.text.as_str() {
            _ if !self.plain => ScalarType::Text,
            "" | "~" | "null" | "Null" | "NULL" => ScalarType::Null,
            "true" | "True" | "TRUE" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => {
                ScalarType::Boolean(true)
            }
            "false" | "False" | "FALSE" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => {
                ScalarType::Boolean(false)
            }
            _ => ScalarType::Text,
        }
    }

    /// The text that a script gets. Scripts written for Azure compare against Python's spelling of booleans.
    pub fn for_script(&self) -> String {
        match self.r#type() {
            ScalarType::Null => String::new(),
            ScalarType::Boolean(true) => "True".into(),
            ScalarType::Boolean(false) => "False".into(),
            ScalarType::Text => self.text.clone(),
        }
    }
}
