//! The controllers of parent runs.
