//! The filtering proxy that carries all guest networking.
