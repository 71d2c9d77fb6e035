//! The inference gateway.
