//! A run's name, what is shown of it, and what it leaves behind.

mod failure_summary;
pub(crate) mod naming;
pub(crate) mod places;
mod publications;
mod timeline;
mod view;
