//! The checksum of a layer in the cache that homes share, so that a damaged one is made again and not handed on.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use aenv_overlaybd::Checksum;

fn note_path(layer: &Path) -> PathBuf {
    layer.with_extension("checksum")
}

/// For the file that is about to be renamed to `layer`. It blocks.
pub fn note(draft: &Path, layer: &Path) -> io::Result<()> {
    fs::write(
        note_path(layer),
        Checksum::of_file(&File::open(draft)?)?.to_string(),
    )
}

/// One that aenv 0.1.0 made has no checksum, and stays. It blocks.
pub fn remove_if_damaged(layer: &Path) -> io::Result<()> {
    let noted = fs::read_to_string(note_path(layer)).unwrap_or_default();
    if noted.is_empty() || noted == Checksum::of_file(&File::open(layer)?)?.to_string() {
        return Ok(());
    }
    fs::remove_file(layer).and_then(|()| fs::remove_file(note_path(layer)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_layer_that_differs_from_its_note_is_removed() {
        let cache = tempfile::tempdir().unwrap();
        let layer = cache.path().join("layer");
        let survives = |bytes: &str| {
            fs::write(&layer, bytes).unwrap();
            remove_if_damaged(&layer).unwrap();
            layer.exists()
        };
        assert!(survives("with no note"));
        note(&layer, &layer).unwrap();
        assert!(survives("with no note") && !survives("with no nose"));
    }
}
