//! The `.aenv.kdl` language: KDL text to a checked [`Spec`].
#![forbid(unsafe_code)]

mod spec;

pub use spec::*;
