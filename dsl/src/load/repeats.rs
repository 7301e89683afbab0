//! Several items may declare the same node, such as the template of an image that their tasks share.

use std::collections::HashMap;

use serde_json::Value;

use crate::spec::{Kind, Node};

#[derive(Default)]
pub(super) struct Repeats {
    /// By whether it is a volume and its name: the first node that an item declared, and its meaning once needed.
    first: HashMap<(bool, String), (usize, Option<Value>)>,
}

impl Repeats {
    /// Whether an item has declared the like of `node` among `nodes`. If not, it must be added to them next.
    pub fn has(&mut self, nodes: &[Node], node: &Node) -> bool {
        if node.place.row.is_none() {
            return false;
        }
        let key = (node.kind() == Kind::Volume, node.name.clone());
        let (index, known) = self.first.entry(key).or_insert((nodes.len(), None));
        let Some(first) = nodes.get(*index) else {
            return false;
        };
        if known.is_none() {
            *known = meaning(first);
        }
        known.is_some() && *known == meaning(node)
    }
}

/// What the node says, without where it says it.
fn meaning(node: &Node) -> Option<Value> {
    let mut body = serde_json::to_value(&node.body).ok()?;
    remove_places(&mut body);
    Some(body)
}

fn remove_places(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            // A user's variable or label may have such a name too, but is never a list of numbers.
            fields.retain(|key, value| !(key.ends_with("place") && value[0].is_number()));
            fields.values_mut().for_each(remove_places);
        }
        Value::Array(elements) => elements.iter_mut().for_each(remove_places),
        _ => {}
    }
}
