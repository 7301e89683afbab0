//! These tests need a file from outside the repository. They are in a module so that one filter selects or skips them all.

mod reference_layer;
