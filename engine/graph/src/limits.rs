//! What a file's `project` line does to the project's limits.

use aenv_control::Limits;
use aenv_dsl::{Kind, Spec};
use aenv_model::Authority;

use crate::wire::{Action, Change};
use crate::{Error, Result};

pub(crate) struct NewLimits {
    pub limits: Limits,
    pub change: Change,
}

impl NewLimits {
    /// Absent if the file changes none. A limit that it leaves out stays as it is.
    pub fn of(spec: &Spec, old: Limits, authority: Authority) -> Result<Option<Self>> {
        let Some(declared) = &spec.project else {
            return Ok(None);
        };
        let limits = Limits {
            sandboxes: declared.limits.sandboxes.or(old.sandboxes),
            builds: declared.limits.builds.or(old.builds),
        };
        let mut reasons = Vec::new();
        for (name, old, new) in [
            ("sandboxes", old.sandboxes, limits.sandboxes),
            ("builds", old.builds, limits.builds),
        ] {
            match (old, new) {
                (Some(old), Some(new)) if new > old && !authority.is_admin() => {
                    let message = format!(
                        "the project may have {old} {name}: only the administrator's key can raise that"
                    );
                    return Err(Error::invalid(message).at(declared.place));
                }
                (Some(old), Some(new)) if new != old => {
                    reasons.push(format!("at most {new} {name}, and no longer {old}"))
                }
                (None, Some(new)) => reasons.push(format!("at most {new} {name}")),
                _ => {}
            }
        }
        let change = Change {
            kind: Kind::Project,
            name: declared.name.clone(),
            action: Action::Update,
            reason: reasons.join("; "),
        };
        Ok((limits != old).then_some(Self { limits, change }))
    }
}
