//! The schedule controller.
