//! `project`, `template`, `group`, `snapshot`, `pool`, `fork` and `volume`.
//!
//! A node with a mistake in it is still declared, as well as it can be, so that the nodes that name it are checked.

use super::Loader;
use super::block::Block;
use crate::describe::file_name;
use crate::limits;
use crate::spec::{
    Body, Fork, Limits, Node, Pick, Pool, Project, Reference, Snapshot, Source, Template,
};
use crate::syntax::Statement;

impl Loader {
    pub(super) fn project(&mut self, statement: &Statement) -> Option<()> {
        let mut limits = Limits::default();
        for limit in &statement.children {
            limits.sandboxes = self
                .values
                .number_at(limit, "sandboxes", 1..=u32::MAX)
                .or(limits.sandboxes);
            limits.builds = self
                .values
                .number_at(limit, "builds", 1..=u32::MAX)
                .or(limits.builds);
        }
        let name = self.values.name(statement.arguments.first()?)?;
        match &self.project {
            None => {
                self.project = Some(Project {
                    name,
                    limits,
                    place: self.values.context.place(statement.head),
                })
            }
            // An included file may say again whose it is.
            Some(first)
                if first.name == name
                    && (limits == first.limits || limits == Limits::default()) => {}
            Some(first) => {
                let help = format!(
                    "the first is at {}:{}",
                    file_name(&self.values.context.files, first.place.file),
                    first.place.line
                );
                return self.values.context.refuse_with(
                    statement.head,
                    "a file and its includes have only one `project`",
                    help,
                );
            }
        }
        Some(())
    }

    pub(super) fn node(&mut self, statement: &Statement) -> Option<()> {
        if self.nodes.len() == limits::NODES {
            return self
                .values
                .context
                .over_limit(statement.head, "nodes", limits::NODES);
        }
        let name = statement
            .arguments
            .first()
            .and_then(|name| self.values.name(name));
        let block = self.block(statement);
        let body = match statement.keyword() {
            "template" => Body::Template(Box::new(self.template(statement, block))),
            "group" => Body::Group(Box::new(self.group(statement, block))),
            "snapshot" => Body::Snapshot(Box::new(self.snapshot(statement, block))),
            "pool" => Body::Pool(Box::new(self.pool(statement, block))),
            "fork" => Body::Fork(Box::new(self.fork(statement, block))),
            _ => Body::Volume,
        };
        let is_output = self.values.flag_at(statement, "output");
        let node = Node {
            name: name?,
            place: self.values.context.place(statement.head),
            body,
        };
        if self.repeats.has(&self.nodes, &node)
            && (node.body != Body::Volume || self.outputs.contains(&node.name) == is_output)
        {
            self.composed.pop_if(|index| *index == self.nodes.len());
            return Some(());
        }
        self.outputs.extend(is_output.then(|| node.name.clone()));
        self.nodes.push(node);
        Some(())
    }

    fn parent(&mut self, statement: &Statement) -> Reference {
        let parent = statement
            .property("from")
            .and_then(|from| self.values.name_or_image(from));
        parent.unwrap_or_else(|| Reference {
            name: String::new(),
            place: self.values.context.place(statement.head),
        })
    }

    fn pick(&mut self, statement: &Statement) -> Option<Pick> {
        let choices = [("highest", Pick::Highest), ("lowest", Pick::Lowest)];
        Some(
            self.values
                .choice(statement.property("pick")?, "pick", &choices)
                .unwrap_or(Pick::Highest),
        )
    }

    /// For the block of a template or a service, whose `kind` of node is lazy.
    pub(super) fn refuse_secrets(&mut self, statement: &Statement, kind: &str) {
        let nested = statement
            .children_named("run")
            .chain(statement.children_named("from"))
            .flat_map(|it| it.children_named("secret"));
        if let Some(secret) = statement.children_named("secret").chain(nested).next() {
            let help = "it is built when you are not there, and secrets are never stored. Use the secret in a template \
                        that is not lazy, and start from that";
            self.values.context.refuse_with::<()>(
                secret.head,
                format!("a lazy {kind} cannot use a secret"),
                help,
            );
        }
    }

    fn template(&mut self, statement: &Statement, block: Block) -> Template {
        let from = self.chosen_from(statement);
        let lazy = self.values.flag_at(statement, "lazy");
        if lazy {
            self.refuse_secrets(statement, "template");
        }
        Template {
            source: from
                .and_then(|from| self.source(from))
                .unwrap_or(Source::Image {
                    reference: String::new(),
                }),
            source_place: self.values.context.place(from.unwrap_or(statement).head),
            lazy,
            machine: block.machine,
            build: block.build,
            settings: block.settings,
        }
    }

    fn snapshot(&mut self, statement: &Statement, block: Block) -> Snapshot {
        Snapshot {
            from: self.parent(statement),
            pick: self.pick(statement),
            lazy: self.values.flag_at(statement, "lazy"),
            build: block.build,
            settings: block.settings,
        }
    }

    fn pool(&mut self, statement: &Statement, block: Block) -> Pool {
        let warm = self
            .values
            .number_at(statement, "warm", 0..=limits::CHILDREN)
            .unwrap_or(0);
        let max = self.values.number_at(statement, "max", 1..=u32::MAX);
        if let Some(max) = max.filter(|max| warm > *max) {
            let message =
                format!("this pool keeps {warm} sandboxes warm, but lets only {max} out at once");
            self.values
                .context
                .warn(statement.head, message, "raise `max`, or lower `warm`");
        }
        Pool {
            from: self.parent(statement),
            warm,
            max,
            settings: block.settings,
        }
    }

    fn fork(&mut self, statement: &Statement, block: Block) -> Fork {
        let count = self
            .values
            .number_at(statement, "count", 1..=limits::CHILDREN);
        let keep = self
            .values
            .number_at(statement, "keep", 1..=limits::CHILDREN)
            .unwrap_or(1);
        if count.is_some_and(|count| count.saturating_mul(keep) > limits::CHILDREN) {
            let message = format!(
                "`count` times `keep` is more than the limit of {} children",
                limits::CHILDREN
            );
            self.values.context.refuse::<()>(statement.head, message);
        }
        let fork = Fork {
            from: self.parent(statement),
            count: count.unwrap_or(limits::CHILDREN),
            seed: self.values.number_at(statement, "seed", 0..=u64::MAX),
            pick: self.pick(statement),
            keep,
            parallel: self
                .values
                .number_at(statement, "parallel", 1..=limits::CHILDREN),
            retries: self
                .values
                .number_at(statement, "retries", 0..=limits::RETRIES)
                .unwrap_or(0),
            build: block.build,
            score: block.score,
            grading: block.grading,
            grade: block.grade,
            collect: block.collect,
            settings: block.settings,
        };
        if let Some(keep) = statement.property("keep").filter(|_| fork.pick.is_none()) {
            self.values.context.refuse_with::<()>(
                keep.span,
                "`keep` needs `pick`",
                "add `pick=\"highest\"` or `pick=\"lowest\"`",
            );
        }
        if !fork.is_job() && block.has_left_out_steps {
            self.values.context.refuse_with::<()>(
                statement.head,
                "`where=` leaves this job no step, so its children would stay running",
                "put the `where=` on the fork",
            );
        } else if !fork.is_job() && !block.has_mistakes {
            if count.is_some_and(|count| count > limits::RUNNING_CHILDREN) {
                let message = format!(
                    "a fork without steps keeps at most {} children",
                    limits::RUNNING_CHILDREN
                );
                self.values.context.refuse_with::<()>(
                    statement.head,
                    message,
                    "lower `count`, or declare several forks",
                );
            }
            let properties =
                ["parallel", "retries"].map(|key| Some((key, statement.property(key)?.span)));
            let children = ["start", "ready"]
                .map(|key| Some((key, statement.children_named(key).next()?.name.span)));
            for (keyword, span) in properties.into_iter().chain(children).flatten() {
                let help = "a fork is a job once it has a step, `score` or `collect`. Without, its children just stay running";
                self.values.context.refuse_with::<()>(
                    span,
                    format!("`{keyword}` is only for a fork that is a job"),
                    help,
                );
            }
        }
        fork
    }
}
