//! The language, through the public interface.

mod datasets;
mod diagnostics;
mod docs;
mod groups;
mod limits;
mod meanings;
mod nodes;
mod properties;
mod rows;
mod specification;
mod support;
