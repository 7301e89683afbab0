//! A network for each sandbox.
