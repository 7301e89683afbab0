//! The `filters` of a list.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::request::Query;

/// Clients send either form.
#[derive(Deserialize)]
#[serde(untagged)]
enum Values {
    List(Vec<String>),
    Set(BTreeMap<String, bool>),
}

pub(crate) struct Filters(BTreeMap<String, Vec<String>>);

impl Filters {
    pub fn of(query: &Query, known: &[&str]) -> Result<Self> {
        let mut filters = BTreeMap::new();
        for (name, values) in query.json::<BTreeMap<String, Values>>("filters")? {
            if !known.contains(&name.as_str()) {
                let known = known.join(", ");
                return Err(Error::invalid(format!(
                    "Invalid filter '{name}': aenv has {known}"
                )));
            }
            let values = match values {
                Values::List(list) => list,
                Values::Set(set) => set.into_keys().collect(),
            };
            filters.insert(name, values);
        }
        Ok(Self(filters))
    }

    pub fn values(&self, name: &str) -> &[String] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }

    /// Whether the filter is absent, or one of its values matches.
    pub fn admits(&self, name: &str, matches: impl Fn(&str) -> bool) -> bool {
        let values = self.values(name);
        values.is_empty() || values.iter().any(|value| matches(value))
    }

    /// Every `label` must match.
    pub fn admits_labels(&self, labels: &Option<HashMap<String, String>>) -> bool {
        let get = |key: &str| labels.as_ref().and_then(|labels| labels.get(key));
        self.values("label")
            .iter()
            .all(|wanted| match wanted.split_once('=') {
                Some((key, value)) => get(key).is_some_and(|own| own == value),
                None => get(wanted).is_some(),
            })
    }
}
