//! `upstream`.

use aenv_model::{Header, Upstream};

use super::Loader;
use crate::names::quote;
use crate::syntax::{Statement, Value};

impl Loader {
    pub(super) fn upstream(
        &mut self,
        statement: &Statement,
        earlier: &[Upstream],
    ) -> Option<Upstream> {
        let url = statement.property("url")?;
        let mut headers = Vec::new();
        for header in &statement.children {
            self.values.context.count_statement(header)?;
            headers.push(self.header(header)?);
        }
        let upstream = Upstream {
            name: self.values.text(statement.arguments.first()?)?,
            url: self.values.text(url)?.trim_end_matches('/').to_owned(),
            env: statement
                .property("env")
                .and_then(|it| self.values.text(it)),
            headers,
        };
        if upstream.secrets().next().is_some() && self.names_an_item(url) {
            return self.values.context.refuse_with(
                url.span,
                "a dataset must not choose where a secret is sent",
                "write the URL out, or take it from a `var`",
            );
        }
        let checked = match earlier.iter().any(|it| it.name == upstream.name) {
            true => Err(format!("two upstreams are named {}", quote(&upstream.name))),
            false => upstream.check(),
        };
        match checked {
            Ok(()) => Some(upstream),
            Err(message) => self.values.context.refuse(statement.head, message),
        }
    }

    fn header(&mut self, statement: &Statement) -> Option<Header> {
        let mut pairs = statement
            .properties
            .iter()
            .filter(|it| it.key.text != "secret");
        let (Some(pair), None) = (pairs.next(), pairs.next()) else {
            let help = r#"write `header Authorization="Bearer" secret="KEY"`, or `header x-api-key="" secret="KEY"`"#;
            return self.values.context.refuse_with(
                statement.head,
                "`header` sets one header",
                help,
            );
        };
        let mut secrets = Vec::new();
        if let Some(secret) = statement.property("secret") {
            self.secret(secret, &mut secrets);
        }
        Some(Header {
            name: pair.key.text.clone(),
            text: self.values.text(&pair.value)?.trim().to_owned(),
            secret: secrets.pop(),
        })
    }

    /// Whether a placeholder in it uses the item of an `each`.
    fn names_an_item(&self, value: &Value) -> bool {
        let placeholders = value
            .text
            .split("{{")
            .skip(1)
            .filter_map(|it| it.split("}}").next());
        let mut words = placeholders
            .flat_map(|it| it.split(|c: char| !c.is_alphanumeric() && !"_-".contains(c)));
        words.any(|word| self.values.bindings.iter().any(|(name, _)| name == word))
    }
}
