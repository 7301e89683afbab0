//! Builds envd with a cargo of its own, since it needs other flags than the program that embeds it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Without relocations, envd's data stays clean, shared between guests and out of their snapshots.
const RUSTFLAGS: &str = "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static";

const PROFILE: [(&str, &str); 3] = [("OPT_LEVEL", "2"), ("PANIC", "abort"), ("STRIP", "symbols")];

fn main() {
    let variable = |name: &str| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let out = PathBuf::from(variable("OUT_DIR"));
    let target = variable("TARGET");
    for input in [
        "../agent/src",
        "../agent/Cargo.toml",
        "../volumes/src",
        "../volumes/Cargo.toml",
        "../wire/src",
        "../wire/Cargo.toml",
        "../../Cargo.lock",
    ] {
        println!("cargo::rerun-if-changed={input}");
    }

    let target_dir = target_dir(&out);
    let mut cargo = Command::new(variable("CARGO"));
    cargo.args([
        "build",
        "--release",
        "--locked",
        "--manifest-path",
        "../agent/Cargo.toml",
        "--bin",
        "envd",
    ]);
    // Naming the target keeps the flags away from procedural macros, which cannot be static.
    cargo
        .args(["--target", &target])
        .arg("--target-dir")
        .arg(&target_dir);
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(belongs_to_outer_build) {
            cargo.env_remove(name);
        }
    }
    cargo
        .env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir);
    cargo.envs(PROFILE.map(|(key, value)| (format!("CARGO_PROFILE_RELEASE_{key}"), value)));
    let status = cargo.status().expect("cannot run cargo");
    assert!(
        status.success(),
        "cannot build envd; linking it needs the static C library (libc6-dev, glibc-static)"
    );

    fs::copy(
        target_dir.join(target).join("release/envd"),
        out.join("envd"),
    )
    .expect("cannot copy envd");
}

/// One folder for check, debug and release builds, beside theirs.
fn target_dir(out: &Path) -> PathBuf {
    let profile = out
        .ancestors()
        .find(|folder| folder.ends_with("build"))
        .and_then(Path::parent);
    profile.and_then(Path::parent).unwrap_or(out).join("envd")
}

fn belongs_to_outer_build(name: &str) -> bool {
    ["RUSTC_WORKSPACE_WRAPPER", "CARGO_INCREMENTAL"].contains(&name)
        || ["CLIPPY_", "CARGO_PROFILE_", "CARGO_FEATURE_", "CARGO_CFG_"]
            .iter()
            .any(|prefix| name.starts_with(prefix))
        || ["RUSTFLAGS", "FEATURE_UNIFICATION"]
            .iter()
            .any(|suffix| name.ends_with(suffix))
}
