//! The pod controller.
