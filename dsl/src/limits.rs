//! Bounds on what a file may ask for. Each is far above real use, and keeps a mistake from using up the machine.

/// The size of one `.aenv.kdl` file or `task.toml`.
pub const FILE_BYTES: u64 = 16 << 20;
/// The files of one `each` together. Of Parquet, the columns in use once they are unpacked.
pub const DATASET_BYTES: u64 = 1 << 30;
pub const PARQUET_FOOTER_BYTES: u64 = 64 << 20;
/// Columns, and the fields within them.
pub const PARQUET_FIELDS: usize = 10_000;
/// What a filter that can lengthen text may make.
pub const FILTERED_BYTES: usize = 16 << 20;
/// Blocks within blocks, in one file.
pub const NESTING: usize = 32;
/// Files that include files.
pub const INCLUDE_DEPTH: usize = 16;
/// The items of every `each` together.
pub const ROWS: usize = 500_000;
/// Nodes, after expansion.
pub const NODES: usize = 250_000;
/// Statements, after expansion.
pub const STATEMENTS: usize = 4_000_000;
/// All text, after expansion.
pub const EXPANDED_BYTES: usize = 256 << 20;
/// A command, or a variable with its name: Linux passes no longer string to a program.
pub const ARGUMENT_BYTES: usize = (128 << 10) - 1;
/// The characters in a name.
pub const NAME_LENGTH: usize = 128;
/// `count`, `keep`, `parallel` and `warm`, and the children of one fork in all.
pub const CHILDREN: u32 = 100_000;
/// The `count` of a fork whose children stay running, which all start at once.
pub const RUNNING_CHILDREN: u32 = 10_000;
pub const RETRIES: u32 = 100;
/// The size of one Compose file or env file.
pub const COMPOSE_BYTES: u64 = 1 << 20;
/// A group's Compose files, once aliases and variables are expanded.
pub const COMPOSE_EXPANDED_BYTES: usize = 16 << 20;
/// A group's Compose file and those that it includes.
pub const COMPOSE_FILES: usize = 64;
/// The items of a service's `volumes`, `tmpfs`, `configs` or `secrets`.
pub const COMPOSE_MOUNTS: usize = 100;
/// The errors that one pass reports.
pub const DIAGNOSTICS: usize = 100;
