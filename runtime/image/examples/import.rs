//! Imports an image without a server, and prints the files of its layers, bottom first.
//!
//!     import STORE '{"kind": "debian", "suite": "bookworm", "packages": ["python3"]}'

use std::process::ExitCode;

use aenv_image::{Images, ImagesConfig, LayerStore};

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    let (store, source) = match &args[..] {
        [verb, rest @ ..] if verb == "convert" => {
            return Ok(aenv_image::convert_main(rest.to_vec()));
        }
        [store, source] => (
            LayerStore::new(store)?,
            serde_json::from_slice(source.as_encoded_bytes())?,
        ),
        _ => return Err("expected a directory and an image source in JSON".into()),
    };
    let images = Images::new(
        store.clone(),
        ImagesConfig::new(vec![std::env::current_exe()?.into(), "convert".into()]),
    )?;
    let (progress, mut lines) = tokio::sync::mpsc::unbounded_channel();
    std::thread::spawn(move || {
        std::iter::from_fn(|| lines.blocking_recv()).for_each(|line| eprintln!("{line}"))
    });
    let runtime = tokio::runtime::Runtime::new()?;
    let image = runtime
        .block_on(runtime.spawn(async move { images.import(&source, None, progress).await }))??;
    image
        .layers
        .iter()
        .for_each(|layer| println!("{}", store.path(layer).display()));
    Ok(ExitCode::SUCCESS)
}
