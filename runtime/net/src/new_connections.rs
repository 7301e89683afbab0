//! Keeping new TCP connections from a container for a moment. Their first packet is dropped, and so sent again later.

use std::fs::File;

use aenv_model::Result;

use crate::{blocking, namespace, nft};

const REMOVE: &str = "table inet aenv_delay\ndelete table inet aenv_delay\n";
/// It ends by itself, should the server die meanwhile.
const ADD: &str = "table inet aenv_delay {
    set delayed { type inet_proto; flags timeout; elements = { tcp timeout 30s }; }
    chain input {
        type filter hook input priority 0
        meta l4proto @delayed tcp flags & (syn | ack) == syn drop
    }
}\n";

pub async fn delay_new_connections(container: File) -> Result<()> {
    apply(container, format!("{REMOVE}{ADD}")).await
}

pub async fn admit_new_connections(container: File) -> Result<()> {
    apply(container, REMOVE.to_owned()).await
}

async fn apply(container: File, script: String) -> Result<()> {
    blocking(move || namespace::inside(&container, || nft::apply(&script))).await
}
