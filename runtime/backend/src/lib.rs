//! The contract that both backends implement.
