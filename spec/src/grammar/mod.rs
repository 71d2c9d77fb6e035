//! What a file may hold, and checking a tree against that. The tables of keys are in `keys/`.

mod context;
mod graph;
pub(crate) mod keys;
mod manual;
pub(crate) mod reference;
mod registered;
mod restrictions;
mod shape;
mod slips;

pub use self::{
    context::Paths,
    manual::key_reference,
    restrictions::{RESTRICTING_KEYS, Restriction},
};
pub(crate) use self::{
    context::{Context, ValueKind, resolve},
    graph::find_cycle,
    registered::Registered,
    shape::{Object, Shape, check_tagged, choose, number},
    slips::{check_repeated_keys, note_unknown_key},
};
