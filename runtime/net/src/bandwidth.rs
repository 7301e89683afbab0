//! A limit on what each sandbox sends out of the router, and on what it gets from there.

use anyhow::{Context, Result};

use crate::nft;
use crate::router_firewall::UPLINK;

const TABLE: &str = "aenv_bandwidth";

/// In the router. It applies at once to sandboxes that run.
pub fn install(bytes_a_second: Option<u64>) -> Result<()> {
    let mut script = format!("table ip {TABLE}\ndelete table ip {TABLE}\n");
    if let Some(rate) = bytes_a_second {
        let meter = "type iface_index; flags dynamic,timeout; timeout 1m; size 65535;";
        let excess = format!("limit rate over {rate} bytes/second");
        // After the policies, so that what they refuse costs nothing.
        script += &format!(
            "table ip {TABLE} {{
                 set sent {{ {meter} }}
                 set received {{ {meter} }}
                 chain forward {{
                     type filter hook forward priority 10
                     oifname \"{UPLINK}\" update @sent {{ meta iif {excess} }} drop
                     iifname \"{UPLINK}\" update @received {{ meta oif {excess} }} drop
                 }}
             }}\n"
        );
    }
    nft::apply(&script)
        .context("cannot apply network-bandwidth, which needs the kernel's nft_limit")
}
