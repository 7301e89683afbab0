//! The static init and agent that runs inside every sandbox.
