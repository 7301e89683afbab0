//! `grade`, and what may follow it or `score`.

use super::Loader;
use super::block::Block;
use crate::grammar::{PROCESSES, STEPS};
use crate::spec::{Command, Grade};
use crate::syntax::Statement;

impl Loader {
    pub(super) fn check_may_follow_score(
        &mut self,
        statement: &Statement,
        block: &Block,
    ) -> Option<()> {
        let keyword = statement.keyword();
        let last = if block.grade.is_some() {
            "grade"
        } else {
            "score"
        };
        let (message, help) = if ["score", "grade"].contains(&keyword) {
            (
                "a fork has either `score` or `grade`".to_owned(),
                "keep one `score`, at the end of the block of `grade`".to_owned(),
            )
        } else if STEPS.contains(&keyword) || PROCESSES.contains(&keyword) || keyword == "take" {
            (
                format!("`{keyword}` cannot follow `{last}`, which comes last"),
                format!(
                    "move it above `{last}`. A step for the grader alone, which the next round must not see, goes in \
                     the block of `{last}`"
                ),
            )
        } else {
            return Some(());
        };
        self.values
            .context
            .refuse_with(statement.name.span, message, help)
    }

    pub(super) fn grade(&mut self, statement: &Statement, fork: &mut Block) -> Option<()> {
        let Block {
            build,
            score,
            grading,
            collect,
            has_mistakes,
            ..
        } = self.block(statement);
        let from = statement.property("from");
        let has_score = score.is_some();
        // Even a faulty `grade` is one, for the nodes that pick by it.
        fork.score = score.or(Some(Command {
            command: String::new(),
            user: None,
            timeout_secs: None,
            place: Default::default(),
        }));
        fork.grading = [build.steps, grading].concat();
        fork.grade = Some(Grade {
            from: from.and_then(|from| self.values.name_or_image(from)),
            collect,
        });

        let context = &mut self.values.context;
        if !has_score && !has_mistakes {
            return context.refuse_with(
                statement.head,
                "this `grade` has no `score`",
                "end its block with `score \"command\"`",
            );
        }
        match (from, statement.children_named("take").next()) {
            (None, Some(take)) => context.refuse_with(
                take.head,
                "`take` is only for a `grade` with `from=`",
                "without `from=`, the grader has all of the child's files",
            ),
            (Some(_), None) => {
                let help = "name what the child leaves for it, as in `take \"/tmp/patch\"`";
                context.warn(
                    statement.head,
                    "this grader gets nothing of the child's",
                    help,
                );
                Some(())
            }
            _ => Some(()),
        }
    }
}
