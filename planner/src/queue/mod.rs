//! Which runs may wait, and in what order: admission, priorities, fair share and quotas.

mod admission;
pub(crate) mod fair_share;
pub(crate) mod groups;
pub(crate) mod order;
pub(crate) mod quotas;
