//! `dashboard`

use std::process::ExitCode;

use aenv_api::native::Status;
use anyhow::Result;
use clap::Args;
use reqwest::Url;

use crate::client::Api;
use crate::output::out;
use crate::settings::Settings;

#[derive(Args)]
pub struct Dashboard {}

impl Dashboard {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let api = Api::connect(settings).await?;
        let status: Status = api.get("/aenv/v1/status", &[]).await?;
        let mut link = Url::parse(&format!("{}/dashboard/", api.url()))?;
        link.query_pairs_mut()
            .append_pair("key", api.key())
            .append_pair("project", &status.project);
        // A browser sends no fragment, so the key reaches no log.
        let fragment = link.query().map(str::to_owned);
        link.set_query(None);
        link.set_fragment(fragment.as_deref());
        out!("{link}");
        Ok(ExitCode::SUCCESS)
    }
}
