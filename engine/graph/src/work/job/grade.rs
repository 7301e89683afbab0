//! `grade`: a second sandbox, which starts once the child's has ended.

use aenv_control::{Profile, SnapshotRef, WorkOptions};
use aenv_node_api::CaptureKind;

use super::attempt::started;
use super::{Child, Ending, Job, Setback};
use crate::Result;
use crate::work::guest::Guest;
use crate::work::take::Taken;
use crate::work::{discard, profile};

/// All that the grader gets of a child.
pub(super) struct Handover {
    /// What it starts from.
    snapshot: SnapshotRef,
    taken: Vec<Taken>,
}

impl Job<'_> {
    pub(super) async fn hand_over(
        &self,
        child: &Guest<'_>,
        captured: Option<&SnapshotRef>,
    ) -> Result<Handover> {
        let snapshot = match (&self.grader, captured) {
            (Some(grader), _) => grader.reference.clone(),
            (None, Some(captured)) => captured.clone(),
            (None, None) => {
                let files = self.work.capture(child.sandbox, CaptureKind::Disk).await;
                files.map_err(|error| error.during("capturing"))?
            }
        };
        let taken = child
            .take_all(&self.fork.grading, &self.after.defaults)
            .await?;
        Ok(Handover { snapshot, taken })
    }

    pub(super) async fn grade(
        &self,
        child: &Child<'_>,
        handover: &Handover,
        ending: &mut Ending,
    ) -> Result<(), Setback> {
        let profile = self.graders_profile();
        let defaults = profile.defaults.clone();
        let options = WorkOptions {
            boot: self.grader.is_none(),
            on_fork: self.grader.is_some(),
            position: Some(child.position),
            child: Some(self.title_of(child)),
        };
        let launched = self.work.launch(&handover.snapshot, profile, options).await;
        let Some(sandbox) = started(launched, ending)? else {
            return Ok(());
        };
        let guest = self.guest_of(child, &sandbox);
        let scored = self
            .score(&guest, defaults, &handover.taken, &mut ending.result)
            .await;
        let outcome = self.conclude(&guest, scored, child, true, ending).await;
        discard(Some(sandbox)).await;
        outcome
    }

    /// It runs what the child wrote, so the fork's own `network` holds for it too.
    fn graders_profile(&self) -> Profile {
        let Some(grader) = &self.grader else {
            return self.after.clone();
        };
        let own = &grader.target.profile;
        let settled = profile::settle(own.clone(), &self.work.recipe);
        Profile {
            network: settled.network,
            needs: settled.needs,
            upstreams: settled.upstreams,
            ..own.clone()
        }
    }
}
