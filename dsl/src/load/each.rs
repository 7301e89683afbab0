//! `each`: which items it takes, and its block for each of them.

use std::rc::Rc;

use super::Loader;
use super::placeholders::Binding;
use crate::dataset::Item;
use crate::limits;
use crate::names::code;
use crate::spec::Row;
use crate::syntax::Statement;

/// An item, and how errors name it.
type Candidate = (Binding, Row);

impl Loader {
    pub(super) fn each(&mut self, each: &Statement) -> Option<()> {
        let variable = self.variable_name(each)?;
        if self.values.is_bound(&variable) {
            let message = format!("{} already names a variable", code(&variable));
            return self.values.context.refuse_with(
                each.arguments[0].span,
                message,
                "choose another name for the item",
            );
        }
        if self.values.bindings.len() == limits::NESTING {
            return self.values.context.refuse(
                each.head,
                format!(
                    "`each` is nested deeper than the limit of {}",
                    limits::NESTING
                ),
            );
        }
        let candidates = self.candidates(each, &variable)?;
        for candidate in self.select(each, &variable, candidates)? {
            self.with_item(each, &variable, candidate, |loader| {
                loader.expand_statements(&each.children)
            })?;
        }
        Some(())
    }

    fn candidates(&mut self, each: &Statement, variable: &str) -> Option<Vec<Candidate>> {
        let here = Row {
            file: self.values.context.script.index,
            line: 0,
            number: 0,
            name: None,
            parent: self.values.context.row,
        };
        let mut candidates = Vec::new();
        for value in each.children_named("values").flat_map(|it| &it.arguments) {
            candidates.extend(self.values.expand(value).map(|text| {
                let name = Some(text.text.clone());
                (Binding::Value(Rc::new(text)), Row { name, ..here })
            }));
        }
        if let Some(list) = each.property("list") {
            for (number, element) in (1..).zip(self.values.elements(list)?) {
                let row = Row {
                    number,
                    ..here.clone()
                };
                candidates.push((Binding::Element(element), row));
            }
        }
        for (file, dataset) in self
            .datasets_of(each, variable)
            .iter()
            .flat_map(|it| it.iter())
        {
            for (index, item) in dataset.items.iter().enumerate() {
                let mut row = Row {
                    file: *file,
                    ..here.clone()
                };
                match item {
                    Item::Line { line, .. } | Item::Csv { line, .. } => row.line = *line,
                    Item::Folder { name, .. } => row.name = Some(name.clone()),
                    _ => row.number = index as u32 + 1,
                }
                candidates.push((Binding::Item(dataset.clone(), index), row));
            }
        }
        Some(candidates)
    }

    /// Applies `where=`, then `sample=`, then `limit=`. The items keep their order.
    fn select(
        &mut self,
        each: &Statement,
        variable: &str,
        candidates: Vec<Candidate>,
    ) -> Option<Vec<Candidate>> {
        if ["where", "sample", "seed", "limit"]
            .iter()
            .all(|key| each.property(key).is_none())
        {
            return Some(candidates);
        }
        let mut number = |key| match each.property(key) {
            Some(value) => self.values.number(value, 0..=u64::MAX).map(Some),
            None => Some(None),
        };
        let (sample, seed, limit) = (number("sample")?, number("seed")?, number("limit")?);
        if let (None, Some(seed)) = (sample, each.property("seed")) {
            let help = "add `sample=100`, for that many items at random";
            return self
                .values
                .context
                .refuse_with(seed.span, "`seed` needs `sample`", help);
        }
        let limit = limit.map_or(usize::MAX, |limit| limit as usize);
        let total = candidates.len();
        // Looking at an item is work, even if it is then left out.
        self.values.context.count_statements(each.head, total)?;
        let mut kept = Vec::new();
        let mut refused = 0;
        for (position, candidate) in (0..).zip(candidates) {
            if sample.is_none() && kept.len() == limit {
                break;
            }
            let verdict = self.with_item(each, variable, candidate.clone(), |loader| {
                loader.values.is_wanted(each)
            })?;
            match verdict {
                // An error names its item.
                None => continue,
                Some(true) => kept.push((position, candidate)),
                Some(false) => refused += 1,
            }
            self.values.context.rows.pop();
        }
        if let Some(condition) = each.property("where")
            && refused == total.max(1)
            && self.values.context.row.is_none()
        {
            self.values.context.warn(
                condition.span,
                "this holds for no item",
                "this `each` declares nothing",
            );
        }
        if let Some(sample) = sample {
            kept.sort_by_cached_key(|(position, _)| lot(seed.unwrap_or(0), *position));
            kept.truncate(sample as usize);
            kept.sort_unstable_by_key(|(position, _)| *position);
        }
        Some(kept.into_iter().take(limit).map(|(_, it)| it).collect())
    }

    fn with_item<T>(
        &mut self,
        each: &Statement,
        variable: &str,
        (binding, row): Candidate,
        work: impl FnOnce(&mut Self) -> T,
    ) -> Option<T> {
        let context = &mut self.values.context;
        if context.rows.len() == limits::ROWS {
            return context.over_limit(each.head, "items", limits::ROWS);
        }
        context.rows.push(row);
        let outer = context.row.replace(context.rows.len() as u32 - 1);
        self.values.bindings.push((variable.to_owned(), binding));
        let outcome = work(self);
        self.values.bindings.pop();
        self.values.context.row = outer;
        (!self.values.context.stopped).then_some(outcome)
    }
}

/// The lowest lots are drawn. This is SplitMix64, written out because a file's sample must never change.
fn lot(seed: u64, position: u64) -> u64 {
    let mix = |state: u64| {
        let once = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let twice = (once ^ (once >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        twice ^ (twice >> 31)
    };
    mix(mix(seed).wrapping_add((position + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}
