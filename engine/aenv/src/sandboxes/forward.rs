//! `forward`: a port of this host that leads to one of a sandbox.

use std::net::{IpAddr, Ipv4Addr};
use std::process::ExitCode;
use std::time::Duration;

use aenv_api::native::SandboxRow;
use anyhow::{Context, Result, ensure};
use clap::Args;
use tokio::net::TcpListener;

use crate::arguments;
use crate::client::Api;
use crate::output::{self, note, out};
use crate::settings::Settings;

#[derive(Args)]
pub struct Forward {
    /// The service of a group [default: its main one]
    #[arg(short, long, value_name = "NAME")]
    service: Option<String>,
    /// The address of this host to listen on
    #[arg(long, value_name = "ADDRESS", default_value_t = Ipv4Addr::LOCALHOST.into())]
    address: IpAddr,
    /// The sandbox
    #[arg(value_parser = arguments::sandbox_id)]
    id: String,
    /// Its port. LOCAL is this host's, which is the same unless given; 0 takes any free one
    #[arg(value_name = "[LOCAL:]PORT", value_parser = ports)]
    ports: (u16, u16),
}

fn ports(text: &str) -> Result<(u16, u16), String> {
    let (local, port) = text.split_once(':').unwrap_or((text, text));
    match (local.parse(), port.parse()) {
        (Ok(local), Ok(port @ 1..)) => Ok((local, port)),
        _ => Err("expected PORT or LOCAL:PORT, from 1 to 65535".to_owned()),
    }
}

impl Forward {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        let Self { id, address, .. } = &self;
        let (local, port) = self.ports;
        let api = Api::connect(settings).await?;
        let row: SandboxRow = api.get("/aenv/v1/sandboxes/{}", &[id]).await?;
        if let Some(service) = &self.service {
            ensure!(
                row.services.contains(service),
                "{id} has no service {service:?}"
            );
        }
        let listener = TcpListener::bind((*address, local))
            .await
            .with_context(|| {
                format!("cannot listen on {address}:{local}: choose another port, as in 0:{port}")
            })?;
        out!("{}", listener.local_addr()?);
        note!("Forwarding to port {port} of {id}, until Ctrl-C.");
        loop {
            let mut client = match listener.accept().await {
                Ok((client, _)) => client,
                Err(error) => {
                    note!("warning: cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(250)).await;
                    continue;
                }
            };
            let api = api.clone();
            let id = id.clone();
            let service = self.service.clone();
            tokio::spawn(async move {
                let _ = client.set_nodelay(true);
                match api.tunnel(&id, service.as_deref(), port).await {
                    Ok(mut server) => {
                        let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
                    }
                    Err(error) => output::report(&error),
                }
            });
        }
    }
}
