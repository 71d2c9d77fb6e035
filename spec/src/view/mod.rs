//! A job as people and programs see it, under the key names of its YAML file. This is the reverse of `read`.
//!
//! It has two forms, which differ in the shape of most values:
//!
//! | Form | Shown by | Holds | A key that is not set |
//! |---|---|---|---|
//! | [`summary`] | The command line | The same fields for every type of job | Is `null` |
//! | [`file`] | The web page | The keys of the job's own type, and its steps | Is left out |
//!
//! `shared.rs` has the parts that are the same in both. A key that is added to [`RunSettings`] appears in both.

pub mod file;
mod shared;
pub mod summary;

pub use self::shared::{Objective, RunSettings, cpus};

/// The grammar's keys that `view` lacks, in the grammar's order. Keys that no job can use do not count.
#[cfg(test)]
fn missing_keys(object: &crate::grammar::Object, view: &serde_json::Value) -> Vec<&'static str> {
    use crate::grammar::Shape;

    object
        .keys()
        .filter(|key| !matches!(key.shape, Shape::AzureOnly | Shape::Unsupported))
        .map(|key| key.name)
        .filter(|name| view.get(name).is_none())
        .collect()
}
