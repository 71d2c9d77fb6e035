//! What a job refers to: uploads, assets, datastores and other runs' outputs.

pub(crate) mod assets;
pub(crate) mod content;
pub(crate) mod locate;
pub(crate) mod programs;
pub(crate) mod resolve;
