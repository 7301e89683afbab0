//! The rows in which a spreadsheet adds up the others.

use csv::StringRecord;

use super::fold;

/// What spreadsheets and their users call such a row, folded.
const LABELS: &[&str] = &[
    "total",
    "totals",
    "grandtotal",
    "subtotal",
    "totalgeneral",
    "totalgénéral",
    "totale",
    "totaal",
    "summe",
    "gesamt",
    "gesamtergebnis",
    "ergebnis",
    "итого",
    "合計",
    "合计",
    "总计",
];
/// These are as likely to name a task.
const WEAK_LABELS: &[&str] = &["sum"];

pub(super) enum Verdict {
    Item,
    Total,
    /// It has the label of a total, and nothing else shows that it is one.
    Doubtful(String),
}

pub(super) fn classify<'a>(
    row: &StringRecord,
    above: impl ExactSizeIterator<Item = &'a StringRecord> + Clone,
) -> Verdict {
    let mut filled = row
        .iter()
        .enumerate()
        .filter(|(_, cell)| !cell.trim().is_empty());
    let Some((_, label)) = filled.next().filter(|_| above.len() > 0) else {
        return Verdict::Item;
    };
    let is_label = LABELS.contains(&fold(label).as_str());
    if !is_label && !WEAK_LABELS.contains(&fold(label).as_str()) {
        return Verdict::Item;
    }
    let adds_up = |(column, cell): (usize, &str)| {
        let cells = above
            .clone()
            .filter_map(|item| item.get(column))
            .filter(|cell| !cell.trim().is_empty());
        let sum: Option<f64> = cells.map(number).sum();
        sum.zip(number(cell))
            .is_some_and(|(sum, total)| (sum - total).abs() <= 1e-6 * total.abs())
    };
    let sums: Vec<bool> = filled.map(adds_up).collect();
    if above.len() > 1 && !sums.is_empty() && !sums.contains(&false) {
        Verdict::Total
    } else if is_label {
        Verdict::Doubtful(label.trim().to_owned())
    } else {
        Verdict::Item
    }
}

fn number(cell: &str) -> Option<f64> {
    cell.trim().replace(',', ".").parse().ok()
}
