//! `publish` and `unpublish`

use std::process::ExitCode;

use aenv_api::native::Published;
use anyhow::Result;
use clap::Args;
use indicatif::HumanBytes;

use crate::client::Api;
use crate::output::{self, note, out};
use crate::settings::Settings;

const ROUTE: &str = "/aenv/v1/published/{}";

#[derive(Args)]
pub struct Publish {
    /// A template or a snapshot
    name: String,
    /// Print the outcome as JSON
    #[arg(long)]
    json: bool,
}

impl Publish {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let published: Published = Api::connect(settings)
            .await?
            .post(ROUTE, &[&self.name], &())
            .await?;
        if self.json {
            output::json(&published)?;
        } else {
            note!("Uploaded {}.", HumanBytes(published.uploaded_bytes));
            out!("{}", published.name);
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
pub struct Unpublish {
    /// A published name
    name: String,
}

impl Unpublish {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        Api::connect(settings)
            .await?
            .delete(ROUTE, &[&self.name])
            .await?;
        Ok(ExitCode::SUCCESS)
    }
}
