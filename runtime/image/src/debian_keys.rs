//! The keys that Debian signs its archive with. Other distributions package them, but stop updating them.

/// Those of Debian 11 to 13, from its package `debian-archive-keyring` 2023.3+deb12u2. They fall under no copyright.
const BUILT_IN: &[u8] = include_bytes!("debian-archive-keyring.gpg");
/// It may have later ones.
const HOSTS: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The contents of a keyring for apt.
pub fn debian_keyring() -> Vec<u8> {
    [BUILT_IN, &std::fs::read(HOSTS).unwrap_or_default()].concat()
}
