//! A group's `compose=`.

use std::collections::{BTreeMap, HashSet};

use super::Loader;
use super::paths::Expect;
use crate::compose;
use crate::spec::{Body, Kind, Service};
use crate::syntax::Statement;

impl Loader {
    /// The services of the group that is about to be declared.
    pub(super) fn compose(&mut self, group: &Statement) -> Option<Vec<Service>> {
        let Some(value) = group.property("compose") else {
            if let Some(main) = group.property("main") {
                let message = "`main=` is only for a group with `compose=`";
                let help = "name a service \"main\"";
                return self.values.context.refuse_with(main.span, message, help);
            }
            let arg = group.children_named("arg").next()?;
            let message = "`arg` is only for a group with `compose=`";
            return self
                .values
                .context
                .refuse_with(arg.head, message, "a service takes `env`");
        };
        let mut variables = BTreeMap::new();
        for arg in group.children_named("arg") {
            variables.extend(self.values.pairs(arg));
        }
        let path = self.values.existing_path(value, Expect::File)?;
        let main = match group.property("main") {
            Some(main) => Some(self.values.name_or_image(main)?),
            None => None,
        };
        let context = &mut self.values.context;
        let named_in = context.script.path.clone();
        let request = compose::Request {
            path: &path,
            named_in: &named_in,
            place: context.place(value.span),
            variables,
            main,
        };
        let outcome = compose::load(request, &mut |source| {
            let index = context.file_index(&source.path);
            context
                .sources
                .entry(index)
                .or_insert_with(|| source.clone());
            index
        });
        for problem in outcome.problems {
            context.report_problem(problem);
        }
        context.spend(value.span, outcome.bytes)?;
        self.values.watched.files.extend(outcome.watched.files);
        self.values.watched.trees.extend(outcome.watched.trees);
        self.composed.push(self.nodes.len());
        Some(outcome.services)
    }

    pub(super) fn settle_compose_images(&mut self) {
        if self.composed.is_empty() {
            return;
        }
        let templates = self
            .nodes
            .iter()
            .filter(|node| node.kind() == Kind::Template);
        let templates: HashSet<String> = templates.map(|node| node.name.clone()).collect();
        for index in &self.composed {
            let Some(Body::Group(group)) = self.nodes.get_mut(*index).map(|node| &mut node.body)
            else {
                continue;
            };
            for service in &mut group.services {
                if let Some(problem) = compose::settle_image(service, &templates) {
                    self.values.context.report_problem(problem);
                }
            }
        }
    }
}
