//! Reaching envd. Firecracker turns a connection to a Unix socket into one to the guest's vsock.

use std::io;
use std::sync::Arc;

use aenv_guest::{Dial, ENVD_PORT};
use aenv_node_api::Connection;
use async_trait::async_trait;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::jail::{Jail, file};

pub struct Vsock(pub Arc<Jail>);

#[async_trait]
impl Dial for Vsock {
    async fn dial(&self) -> io::Result<Connection> {
        let dialled = async { reach_envd(self.0.connect(file::VSOCK).await?).await }.await;
        dialled.map_err(|error| match self.0.has_ended() {
            true => io::Error::new(io::ErrorKind::NotConnected, "Firecracker has ended"),
            false => error,
        })
    }
}

pub async fn reach_envd(mut stream: UnixStream) -> io::Result<Connection> {
    stream
        .write_all(format!("CONNECT {ENVD_PORT}\n").as_bytes())
        .await?;
    // envd never speaks first, so nothing follows this line.
    let mut line = [0; 32];
    let mut length = 0;
    while !line[..length].ends_with(b"\n") {
        match stream.read(&mut line[length..]).await? {
            0 => {
                return Err(io::Error::new(
                    io::ErrorKind::ConnectionRefused,
                    "envd is not listening",
                ));
            }
            count => length += count,
        }
    }
    if line.starts_with(b"OK ") {
        Ok(Box::pin(stream))
    } else {
        Err(io::ErrorKind::InvalidData.into())
    }
}
