//! A table's column definitions. By default the binlog has only the column types, so the checkpoint stores these.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::catalog::Table;
use crate::sql::{Session, define_row};

/// A table's columns, in order.
#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
pub struct TableLayout(pub Vec<ColumnDefinition>);

/// A column, as `information_schema.columns` describes it.
#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
pub struct ColumnDefinition {
    /// The column's name.
    #[serde(rename = "name")]
    pub name: String,
    /// The full type, such as `enum('a','b')` or `int unsigned`.
    #[serde(rename = "type")]
    pub type_text: String,
    /// The character set of a text column.
    #[serde(rename = "charset", default, skip_serializing_if = "Option::is_none")]
    pub charset: Option<String>,
    /// Whether this is a generated column.
    #[serde(rename = "is_generated", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_generated: bool,
    /// The type that a DDL statement declared, until the catalog confirms it. While this is set, only `name` is valid.
    #[serde(rename = "declared", default, skip_serializing_if = "Option::is_none")]
    pub unconfirmed_type: Option<String>,
}

define_row! {
    struct ColumnRow {
        name: String,
        type_text: String,
        charset: Option<String>,
        is_generated: bool,
    }
}

impl TableLayout {
    /// Reads the current layout of `table` from the catalog.
    pub async fn read(session: &mut Session, table: &Table) -> Result<Self> {
        let template = "SELECT column_name, column_type, character_set_name, coalesce(generation_expression, '') <> '' \
                        FROM information_schema.columns WHERE table_schema = {schema} AND table_name = {name} \
                        ORDER BY ordinal_position";
        let rows = session.fetch_all::<ColumnRow>(&table.build_catalog_query(template)).await?;
        let build_definition = |ColumnRow { name, type_text, charset, is_generated }| ColumnDefinition {
            name,
            type_text,
            charset,
            is_generated,
            unconfirmed_type: None,
        };
        Ok(Self(rows.into_iter().map(build_definition).collect()))
    }

    /// Returns the index and definition of the column `name`.
    pub fn find_column(&self, name: &str) -> Option<(usize, &ColumnDefinition)> {
        self.0.iter().enumerate().find(|(_, column)| column.name == name)
    }
}

impl ColumnDefinition {
    /// Returns the type without its modifiers, such as `enum` or `int`.
    pub fn get_type_name(&self) -> &str {
        self.type_text.split(['(', ' ']).next().unwrap_or_default()
    }

    /// Returns the labels of an `ENUM` or `SET`.
    pub fn parse_labels(&self) -> Vec<String> {
        let mut labels = Vec::new();
        let mut characters = self.type_text.chars().peekable();
        while characters.any(|character| character == '\'') {
            let next_label_character = || match characters.next()? {
                '\'' => characters.next_if_eq(&'\''),
                '\\' => characters.next().map(|escaped| match escaped {
                    '0' => '\0',
                    'n' => '\n',
                    'r' => '\r',
                    other => other,
                }),
                other => Some(other),
            };
            labels.push(std::iter::from_fn(next_label_character).collect());
        }
        labels
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn enum_labels_are_unescaped() {
        let type_text = r"enum('a,b','it''s','','x\ny\\')".into();
        let column = ColumnDefinition { type_text, ..ColumnDefinition::default() };
        assert_eq!(column.get_type_name(), "enum");
        assert_eq!(column.parse_labels(), ["a,b", "it's", "", "x\ny\\"]);
    }
}
