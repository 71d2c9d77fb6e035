//! A run's name, what users do to it, what is shown of it, and what it leaves behind.

pub(crate) mod failure_summary;
pub(crate) mod lifecycle;
pub(crate) mod naming;
pub(crate) mod places;
pub(crate) mod properties;
pub(crate) mod provenance;
pub(crate) mod publications;
pub(crate) mod queries;
pub(crate) mod reader;
pub(crate) mod results;
pub(crate) mod timeline;
pub(crate) mod view;
pub(crate) mod watch;
