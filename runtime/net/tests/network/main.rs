//! Real packets through real namespaces. Each test makes its own host and its own stand-in internet.

mod host;
mod lifecycle;
mod links;
mod policies;
mod resolver;
mod world;
