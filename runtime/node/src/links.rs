//! The links to a sandbox's envds: one, or one for each service of a group.

use aenv_guest::{Detach, Link};
use aenv_model::Service;
use parking_lot::Mutex;

#[derive(Default)]
pub struct Links {
    pub main: Link,
    /// Of the group that it last ran as, the main service first.
    by_service: Mutex<Vec<(String, Link)>>,
}

impl Links {
    /// Gives each service's link. Those that it had go on, so that their streams survive an eviction.
    pub fn set_services(&self, services: &[&Service]) -> Vec<Link> {
        let mut by_service = self.by_service.lock();
        let earlier = std::mem::take(&mut *by_service);
        for (index, Service { name, .. }) in services.iter().enumerate() {
            let kept = earlier.iter().skip(1).find(|(other, _)| other == name);
            let link = match kept {
                _ if index == 0 => self.main.clone(),
                Some((_, link)) => link.clone(),
                None => Link::new(),
            };
            by_service.push((name.clone(), link));
        }
        by_service.iter().map(|(_, link)| link.clone()).collect()
    }

    pub fn of_service(&self, name: &str) -> Option<Link> {
        let by_service = self.by_service.lock();
        let found = by_service.iter().find(|(other, _)| other == name);
        found.map(|(_, link)| link.clone())
    }

    /// The main one first.
    pub fn all(&self) -> Vec<Link> {
        let by_service = self.by_service.lock();
        let others = by_service.iter().skip(1).map(|(_, link)| link.clone());
        std::iter::once(self.main.clone()).chain(others).collect()
    }

    pub fn detach(&self, why: Detach) {
        self.all().iter().for_each(|link| link.detach(why));
    }
}
