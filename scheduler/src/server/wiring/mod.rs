//! Builds the parts of a term and connects them, layer by layer.

mod api;
pub(crate) mod controllers;
mod core;
mod providers;
mod request_services;
mod services;

pub(crate) use self::{
    api::{api, health},
    controllers::Controllers,
    core::Core,
    services::{Added, Services},
};
