//! Everything that envd remembers.

use std::cell::RefCell;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use aenv_wire::init::Defaults;
use tokio::sync::Mutex;

use crate::clock::Clock;
use crate::error::Result;
use crate::files::Watchers;
use crate::init::Kernel;
use crate::metrics::Meter;
use crate::process::Processes;
use crate::server::Connections;
use crate::users::{Accounts, User};

pub struct Agent {
    /// Only in a microVM.
    pub kernel: Option<Arc<Mutex<Kernel>>>,
    pub clock: Rc<Clock>,
    pub defaults: RefCell<Defaults>,
    /// Those of the last wake.
    pub nameservers: RefCell<Vec<Ipv4Addr>>,
    pub processes: Processes,
    pub watchers: Rc<Watchers>,
    pub connections: Connections,
    pub meter: Meter,
}

impl Agent {
    pub fn new(kernel: Option<Kernel>) -> Self {
        let clock = Rc::new(Clock::new());
        Self {
            kernel: kernel.map(|kernel| Arc::new(Mutex::new(kernel))),
            defaults: RefCell::default(),
            nameservers: RefCell::default(),
            processes: Processes::default(),
            watchers: Rc::new(Watchers::new(clock.clone())),
            connections: Connections::default(),
            meter: Meter::default(),
            clock,
        }
    }

    /// The named user, or the sandbox's default one.
    pub fn user(&self, name: Option<&str>) -> Result<User> {
        let defaults = self.defaults.borrow();
        let name = [name, defaults.user.as_deref()]
            .into_iter()
            .flatten()
            .find(|name| !name.is_empty());
        Accounts::read().user(name.unwrap_or("0"))
    }

    /// The sandbox's default directory, if it has one.
    pub fn workdir(&self, user: &User) -> Option<PathBuf> {
        self.defaults
            .borrow()
            .workdir
            .as_deref()
            .filter(|path| !path.is_empty())
            .map(|path| user.resolve(path))
    }
}
