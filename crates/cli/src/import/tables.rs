//! Imports a connector that publishes the changes of ordinary tables.

use super::Importer;
use super::converters::MessagePart;

impl Importer<'_> {
    /// Imports the `[changes]` settings.
    pub(super) fn import_tables(&mut self) {
        let flag_tables =
            self.get_flag("table").map(|list| list.split(',').map(|table| table.trim().to_owned()).collect());
        let included_tables = self.take_included_tables();
        let origin = if flag_tables.is_some() { "--table" } else { "table.include.list" };
        let tables: Vec<String> = flag_tables.or(included_tables).unwrap_or_default();
        if tables.is_empty() {
            self.add_error(origin, "the list is missing, or has patterns; list the tables with --table, with commas");
        } else {
            self.document.set("changes.tables", tables.clone(), origin);
        }
        match self.connector.take("topic.prefix").or(self.connector.take("database.server.name")) {
            Some(name) => self.document.set("changes.name", name, "topic.prefix"),
            None => self.add_error("topic.prefix", "the setting is missing"),
        }
        for (part, key) in [(MessagePart::Key, "key.converter"), (MessagePart::Value, "value.converter")] {
            if self.take_converter(part).is_some_and(|converter| converter != "json") {
                self.add_error(
                    key,
                    "a table's changes are supported only with the JSON converter and schemas.enable=false",
                );
            }
        }
        for kind in ["include", "exclude"] {
            self.import_column_list(kind, &tables);
        }
        self.take_choice("include.query", &["false"]);
        if self.take_bool("tombstones.on.delete") == Some(false) {
            self.document.set("changes.tombstones", false, "tombstones.on.delete");
        }
        if self.take_choice("skipped.operations", &["t", "none"]).as_deref() != Some("none") {
            self.document.set("changes.truncates", false, "skipped.operations, whose default is t");
        }
    }

    fn import_column_list(&mut self, kind: &str, tables: &[String]) {
        let key = format!("column.{kind}.list");
        let Some(list) = self.connector.take(&key) else { return };
        let Some(mut columns) = parse_literal_patterns(&list) else {
            return self.add_error(&key, "the list has patterns; list the columns by name");
        };
        let belongs_to = |column: &String, table: &String| {
            let owner = format!(".{}", column.rsplit_once('.').map_or("", |(owner, _)| owner)).to_lowercase();
            owner.ends_with(&format!(".{}", table.to_lowercase()))
        };
        // An entry is dropped only if it is certainly for another table. One that is wrongly kept only stops the relay,
        // but one that is wrongly dropped could publish an excluded column.
        let is_of_other_table =
            |column: &String| column.matches('.').count() == 2 && !tables.iter().any(|table| belongs_to(column, table));
        columns
            .retain(|column| !is_of_other_table(column) || tables.iter().any(|table| table.contains(['"', '`', '$'])));
        match tables.iter().find(|table| kind == "include" && !columns.iter().any(|column| belongs_to(column, table))) {
            Some(table) => self.add_error(
                &key,
                format!("the list has no column of {table}, of which Debezium then sends none; list at least its key"),
            ),
            None if columns.is_empty() => {}
            None => self.document.set(&format!("changes.{kind}_columns"), columns, &key),
        }
    }

    /// Returns the included tables without the connector's signal table, or `None` if the list is missing or has
    /// patterns.
    pub(super) fn take_included_tables(&mut self) -> Option<Vec<String>> {
        let signal_table = self.connector.take("signal.data.collection");
        let mut tables = parse_literal_patterns(
            &self.connector.take("table.include.list").or(self.connector.take("table.whitelist"))?,
        )?;
        tables.retain(|table| Some(table) != signal_table.as_ref());
        Some(tables)
    }
}

/// Returns the one name that the regex `pattern` matches, or `None` if it may match several. An unescaped dot is
/// treated as a literal dot.
pub fn parse_literal_pattern(pattern: &str) -> Option<String> {
    let name = pattern.trim().trim_start_matches('^').trim_end_matches('$').replace("\\.", ".").replace("\\-", "-");
    (name.starts_with("${") || !name.contains(['*', '+', '?', '|', '(', '[', '{', '\\'])).then_some(name)
}

fn parse_literal_patterns(list: &str) -> Option<Vec<String>> {
    list.split(',').filter(|pattern| !pattern.trim().is_empty()).map(parse_literal_pattern).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_literal_patterns_are_converted() {
        assert_eq!(parse_literal_patterns(r"^public\.orders$, shop.items,").unwrap(), ["public.orders", "shop.items"]);
        assert_eq!(parse_literal_patterns("shop.items,public.order_.*"), None);
    }
}
