//! The `.aenv.kdl` language: KDL text to a checked [`Spec`].
//!
//! [`load`] reads a file (`text`), splits it into statements (`syntax`), checks their shapes once (`grammar`), expands
//! `var`, `each` and `include` (`load`, `dataset`), and checks the names that nodes and services use (`references`,
//! `services`). Every stage carries on after an error, so one pass reports them all.
#![forbid(unsafe_code)]

mod compose;
mod dataset;
mod describe;
mod diagnostic;
mod expression;
mod format;
mod grammar;
mod image_or_name;
mod image_reference;
pub mod limits;
mod load;
mod names;
mod phrase;
mod references;
mod services;
mod settings;
mod spec;
mod syntax;
mod text;
mod units;

pub use diagnostic::{Diagnostic, Diagnostics, Severity};
pub use format::{format_file, format_text};
pub use grammar::keywords;
pub use image_or_name::{full_image_reference, image_instead_of_name};
pub use load::{Loaded, Watched, load, load_text};
pub use names::{BUILT_IN_TEMPLATES, check_name, suggest};
pub use phrase::{Phrase, PhrasePart};
pub use settings::load_settings;
pub use spec::*;
pub use units::{parse_duration, parse_size};
