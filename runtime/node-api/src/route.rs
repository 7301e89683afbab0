use aenv_model::Header;
use serde::{Deserialize, Serialize};

use crate::Tenant;

/// An upstream, with all that it takes to call it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub name: String,
    pub url: String,
    pub headers: Vec<RouteHeader>,
    /// Present if the host may connect only where this one is allowed.
    pub tenant: Option<Tenant>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct RouteHeader {
    pub header: Header,
    /// The value of the secret that the header names, if the server has it.
    pub secret: Option<String>,
}

impl Route {
    pub fn forget_secrets(&mut self) {
        self.headers.iter_mut().for_each(|it| it.secret = None);
    }
}

impl std::fmt::Debug for RouteHeader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.header.fmt(f)
    }
}
