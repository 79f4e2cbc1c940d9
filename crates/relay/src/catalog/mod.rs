//! Looks up tables and columns in the database catalog by their configured names.

mod definition;

use std::fmt;

pub use definition::{TableDefinition, hash_columns, read_visibility_guard};
use outboxd_core::Error;

use crate::config::Identifier;
use crate::format_version::require_supported_version_comment;
use crate::sql::{ColumnType, Dialect, Session, Sql, define_row, sql};
use crate::{Result, TableName};

/// The database, default schema and user of a session.
#[derive(Clone, Default)]
pub struct SessionInfo {
    /// The database name. `None` if the server does not distinguish databases from schemas.
    pub database: Option<String>,
    /// The default schema.
    pub schema: Option<String>,
    /// The user, in the syntax of a GRANT statement.
    pub user: Option<String>,
}

/// A table's name, as the catalog stores it.
#[derive(Clone)]
pub struct Table {
    /// The table's schema, if the database has schemas.
    pub schema: Option<String>,
    /// The unquoted table name.
    pub name: String,
    /// The quoted and qualified name.
    pub sql: Sql,
    /// For an outbox, the key of its stored state. It is the table's original name, and a rename does not change it.
    pub pipeline_id: String,
    /// The schema that the outbox had at its first run. A move to another schema does not change it.
    pub original_schema: Option<String>,
}

/// A column's definition, as read from the catalog.
#[derive(Clone)]
pub struct Column {
    /// The unquoted column name.
    pub name: String,
    /// The quoted column name.
    pub sql: Sql,
    /// The category of the column's type.
    pub column_type: ColumnType,
    /// The type with its length or precision, as written in a column definition.
    pub declared_type: String,
    /// Whether the column is a generated column.
    pub is_generated: bool,
    /// Whether the column accepts NULL.
    pub is_nullable: bool,
    /// The default expression, as the catalog prints it.
    pub default: Option<String>,
    /// Whether the database assigns each new row a higher value.
    pub is_auto_increment: bool,
    /// Whether the column is part of the primary key.
    pub is_primary_key: bool,
    /// Whether every update of the row changes the column, unless the update assigns it.
    pub is_auto_updated: bool,
    /// The text of the CHECK constraints or enum labels that restrict the column's values.
    pub constraint: Option<String>,
}

define_row! {
    /// A row of [`Dialect::tables_query`].
    struct TableRow {
        schema: Option<String>,
        name: String,
        is_transactional: bool,
        comment: Option<String>,
    }
}

define_row! {
    /// A row of [`Dialect::columns_query`].
    struct ColumnRow {
        name: String,
        type_name: String,
        is_nullable: bool,
        default: Option<String>,
        is_auto_increment: bool,
        is_primary_key: bool,
        is_auto_updated: bool,
        constraint: Option<String>,
        declared_type: String,
        is_generated: bool,
    }
}

impl SessionInfo {
    /// Reads the database, default schema and user of `session`.
    pub async fn read(session: &mut Session) -> Result<Self> {
        let query = Sql::from(session.dialect.session_info_query);
        let (database, schema, user) =
            session.fetch_one::<(Option<String>, Option<String>, Option<String>)>(&query).await?;
        Ok(Self { database, schema, user })
    }
}

impl Table {
    /// Creates a table reference from the exact `schema` and `name`, without a catalog lookup.
    pub fn new(dialect: &Dialect, schema: Option<String>, name: String) -> Self {
        let parts = schema.iter().chain([&name]).map(|part| Sql::quote_identifier(part, dialect.identifier_quote));
        Self { sql: Sql::join(parts, "."), original_schema: schema.clone(), schema, pipeline_id: name.clone(), name }
    }

    /// Returns the table that `CREATE TABLE` with `name` would create.
    pub fn from_name(dialect: &Dialect, session_info: &SessionInfo, name: &TableName) -> Self {
        let to_stored_name = |part: &Identifier| {
            if dialect.lowercases_identifiers && !part.is_quoted {
                part.text.to_ascii_lowercase()
            } else {
                part.text.clone()
            }
        };
        Self::new(
            dialect,
            name.schema.as_ref().map(to_stored_name).or(session_info.schema.clone()),
            to_stored_name(&name.table),
        )
    }

    /// Looks up `table_name` case-insensitively. Fails if the name is ambiguous, or the table is not transactional.
    pub async fn find(session: &mut Session, table_name: &TableName) -> Result<Option<Self>> {
        let schema = table_name.schema.as_ref().map(|schema| schema.text.as_str());
        let mut matches =
            find_matching_tables(session, SchemaFilter::AnyCase(schema), "=", &table_name.table.text).await?;
        // A shell strips quotes, so an exact match takes precedence even if the name is unquoted. A lower-case match is
        // next.
        let has_spelling = |table: &Self, convert_case: fn(&str) -> String| {
            let is_same_schema = schema.is_none_or(|schema| {
                table.schema.as_ref().is_none_or(|table_schema| *table_schema == convert_case(schema))
            });
            table.name == convert_case(&table_name.table.text) && is_same_schema
        };
        for convert_case in [str::to_owned, str::to_lowercase] {
            if matches.iter().any(|(table, _)| has_spelling(table, convert_case)) {
                matches.retain(|(table, _)| has_spelling(table, convert_case));
            }
        }
        match matches.as_slice() {
            [] => Ok(None),
            [(table, true)] => Ok(Some(table.clone())),
            [(table, false)] => Err(Error::needs_operator(
                "table_not_transactional",
                format!("{table} is not transactional, so it keeps the events of transactions that roll back"),
                format!("Convert it with: {}", sql!(session.dialect.make_transactional, table = &table.sql)),
            )),
            _ => {
                let names: Vec<String> = matches.iter().map(|(table, _)| table.to_string()).collect();
                let message = format!("{table_name} could be any of {}", names.join(", "));
                Err(Error::invalid_config("table", message, "Write the name in its exact letter case")
                    .with_code("ambiguous_table_name"))
            }
        }
    }

    /// Returns the names that contain "outbox" in the schema of `table_name`, as suggestions for a name that is not
    /// found.
    pub async fn list_outbox_candidates(session: &mut Session, table_name: &TableName) -> Result<Vec<String>> {
        let schema = table_name.schema.as_ref().map(|schema| schema.text.as_str());
        let names = find_matching_tables(session, SchemaFilter::AnyCase(schema), "LIKE", "%outbox%")
            .await?
            .into_iter()
            .map(|(table, _)| table.name);
        Ok(names.filter(|name| !name.starts_with("outboxd_") && !name.ends_with("_seq")).collect())
    }

    /// The names of the tables in this table's schema that the catalog shows to this user.
    pub async fn list_sibling_names(&self, session: &mut Session) -> Result<Vec<String>> {
        let tables = find_matching_tables(session, SchemaFilter::Exact(self.schema.as_deref()), "LIKE", "%").await?;
        Ok(tables.into_iter().map(|(table, _)| table.name).collect())
    }

    /// Returns the table `name` in this table's schema.
    pub fn get_sibling(&self, dialect: &Dialect, name: &str) -> Self {
        Self::new(dialect, self.schema.clone(), name.to_owned())
    }

    /// Whether a table or sequence has this name, in any letter case.
    pub async fn exists(&self, session: &mut Session) -> Result<bool> {
        Ok(!find_matching_tables(session, SchemaFilter::Exact(self.schema.as_deref()), "=", &self.name)
            .await?
            .is_empty())
    }

    /// Reads the table's columns from the catalog.
    pub async fn read_columns(&self, session: &mut Session) -> Result<Vec<Column>> {
        let dialect = session.dialect;
        let to_column = |row: ColumnRow| Column {
            sql: Sql::quote_identifier(&row.name, dialect.identifier_quote),
            name: row.name,
            column_type: (dialect.parse_column_type)(&row.type_name),
            is_nullable: row.is_nullable,
            default: row.default,
            is_auto_increment: row.is_auto_increment,
            is_primary_key: row.is_primary_key,
            is_auto_updated: row.is_auto_updated,
            constraint: row.constraint,
            declared_type: row.declared_type,
            is_generated: row.is_generated,
        };
        let rows = session.fetch_all::<ColumnRow>(&self.build_catalog_query(dialect.columns_query)).await?;
        Ok(rows.into_iter().map(to_column).collect())
    }

    /// For a table with the columns that `init` creates, whether it is the cursor table.
    pub async fn has_cursor_column(&self, session: &mut Session) -> Result<bool> {
        let Some(name) = session.dialect.cursor_column else { return Ok(false) };
        Ok(self.read_columns(session).await?.iter().any(|column| column.name == name))
    }

    /// Fills the `{schema}` and `{name}` holes of `template` with this table's schema and name.
    pub fn build_catalog_query(&self, template: &'static str) -> Sql {
        sql!(template, schema = Sql::bind_optional_text(self.schema.as_ref()), name = Sql::bind_text(&self.name))
    }

    /// Returns the name of the table's index of pending rows, truncated to fit every database's identifier limit.
    pub fn get_index_name(&self) -> String {
        outboxd_client::schema::build_pending_index_name(&self.name)
    }

    /// Returns [`Self::get_index_name`] as a quoted identifier.
    pub fn get_index_identifier(&self, dialect: &Dialect) -> Sql {
        Sql::quote_identifier(&self.get_index_name(), dialect.identifier_quote)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(schema) = &self.schema {
            write!(f, "{schema}.")?;
        }
        f.write_str(&self.name)
    }
}

impl Column {
    /// Creates a column that exists in no table, and is selected as NULL.
    #[cfg(test)]
    pub fn new_synthetic(name: &'static str, column_type: ColumnType) -> Self {
        Self {
            name: name.into(),
            sql: "NULL".into(),
            column_type,
            declared_type: String::new(),
            is_generated: false,
            is_nullable: true,
            default: None,
            is_auto_increment: false,
            is_primary_key: name == "id",
            is_auto_updated: false,
            constraint: None,
        }
    }

    /// Whether the column has a default other than NULL.
    pub fn has_default(&self) -> bool {
        self.default.as_deref().is_some_and(|default| !default.starts_with("NULL"))
    }

    /// Returns the default value, unless it is computed. Catalogs print a literal quoted with a cast, quoted, or
    /// unquoted.
    pub fn get_literal_default(&self) -> Option<String> {
        let default = self.default.as_deref().filter(|_| self.has_default())?;
        match default.strip_prefix('\'').and_then(|rest| rest.rsplit_once('\'')) {
            Some((quoted, _)) => Some(quoted.replace("''", "'")),
            None => (!default.contains('(') && !default.to_lowercase().starts_with("current_")).then(|| default.into()),
        }
    }

    /// The column as an expression that yields text.
    pub fn as_text(&self, dialect: &Dialect) -> Sql {
        if self.column_type == ColumnType::Text {
            self.sql.clone()
        } else {
            sql!(dialect.cast_to_text, column = &self.sql)
        }
    }
}

/// The schema in which tables are looked up. `None` is the default schema.
enum SchemaFilter<'a> {
    /// A name from the settings, which matches in any letter case.
    AnyCase(Option<&'a str>),
    /// A name as it is written in statements.
    Exact(Option<&'a str>),
}

/// Returns the tables that match `name` under `operator`, each with whether it is transactional.
///
/// Fails if a table has a newer format version. Every table is looked up here before use, so no such table is used.
async fn find_matching_tables(
    session: &mut Session,
    schema_filter: SchemaFilter<'_>,
    operator: &'static str,
    name: &str,
) -> Result<Vec<(Table, bool)>> {
    let dialect = session.dialect;
    let (schema, schema_case_function) = match schema_filter {
        SchemaFilter::AnyCase(Some(schema)) => (Some(schema), "lower"),
        SchemaFilter::AnyCase(None) => (None, ""),
        SchemaFilter::Exact(schema) => (schema, ""),
    };
    let query = sql!(
        dialect.tables_query,
        schema = Sql::bind_optional_text(schema),
        schema_case_function,
        operator,
        name = Sql::bind_text(name)
    );
    let mut tables = Vec::new();
    for row in session.fetch_all::<TableRow>(&query).await? {
        let table = Table::new(dialect, row.schema, row.name);
        if let Some(comment) = &row.comment {
            require_supported_version_comment(&table, comment)?;
        }
        tables.push((table, row.is_transactional));
    }
    Ok(tables)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn literal_default_is_unquoted_and_computed_default_is_omitted() {
        for (default, expected) in [
            ("'it''s'::text", Some("it's")),
            ("'NEW'", Some("NEW")),
            ("0", Some("0")),
            ("NULL::text", None),
            ("now()", None),
            ("CURRENT_TIMESTAMP", None),
        ] {
            let column = Column { default: Some(default.into()), ..Column::new_synthetic("status", ColumnType::Text) };
            assert_eq!(column.get_literal_default().as_deref(), expected, "{default}");
        }
    }
}
