//! Embeds our changes to CRIU, for `aenv setup` to apply.

use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=criu");
    let entries = fs::read_dir("criu")
        .expect("cannot list the changes to CRIU")
        .flatten();
    let mut names: Vec<_> = entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect();
    names.retain(|name| {
        [".c", ".h", ".patch"]
            .iter()
            .any(|ending| name.ends_with(ending))
    });
    names.sort();

    let mut list = String::new();
    for name in names {
        let text =
            format!("include_str!(concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/criu/\", {name:?}))");
        let _ = writeln!(list, "({name:?}, {text}),");
    }
    let out = PathBuf::from(env::var("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(out.join("changes.rs"), format!("&[{list}]")).expect("cannot write to OUT_DIR");
}
