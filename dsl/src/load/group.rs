//! `group` and its services.

use std::collections::BTreeSet;

use super::Loader;
use super::block::Block;
use crate::names::check_name;
use crate::spec::{After, Condition, Group, Service, Source};
use crate::syntax::{Statement, Value};

impl Loader {
    pub(super) fn group(&mut self, statement: &Statement, block: Block) -> Group {
        let lazy = self.values.flag_at(statement, "lazy");
        let mut services = self.compose(statement).unwrap_or_default();
        for service in statement.children_named("service") {
            if lazy {
                self.refuse_secrets(service, "group");
            }
            services.extend(self.service(service));
        }
        Group {
            services,
            lazy,
            build_network: block.build.network,
            settings: block.settings,
        }
    }

    fn service(&mut self, statement: &Statement) -> Option<Service> {
        let block = self.block(statement);
        let (source, source_span) = match (statement.property("from"), self.chosen_from(statement))
        {
            (Some(value), _) => (self.template_or_image(value), value.span),
            (None, Some(from)) => (self.source(from), from.head),
            (None, None) => (None, statement.head),
        };
        let listed = |keyword| {
            statement
                .children_named(keyword)
                .flat_map(|list| &list.arguments)
        };
        let after = statement
            .property("after")
            .into_iter()
            .chain(listed("after"))
            .filter_map(|value| self.after(value))
            .collect();
        let mut aliases = BTreeSet::new();
        for value in listed("alias") {
            aliases.extend(self.values.text(value));
        }
        let member = aenv_model::Service {
            name: self.values.text(statement.arguments.first()?)?,
            aliases,
            networks: [aenv_model::Service::DEFAULT_NETWORK.to_owned()].into(),
            ..Default::default()
        };
        Some(Service {
            member,
            place: self.values.context.place(statement.head),
            source: source.unwrap_or(Source::Image {
                reference: String::new(),
            }),
            source_place: self.values.context.place(source_span),
            machine: block.machine,
            build: block.build,
            after,
            folders: Vec::new(),
        })
    }

    fn template_or_image(&mut self, value: &Value) -> Option<Source> {
        if check_name(&self.values.text(value)?).is_ok() {
            self.values.reference(value).map(Source::Template)
        } else {
            self.image(value)
        }
    }

    fn after(&mut self, value: &Value) -> Option<After> {
        Some(After {
            service: self.values.text(value)?,
            condition: Condition::Ready,
            place: self.values.context.place(value.span),
        })
    }
}
