//! Events from ordinary tables: each insert, update and delete in the log, interleaved with an initial snapshot.

mod chunk;
mod driver;
mod envelope;
mod snapshot_progress;
mod truncate_barrier;

pub use chunk::{Chunk, KeyRange, KeyValues};
pub use driver::{TableCaptureDriver, TableSchema};
pub use envelope::{Change, ChangeMetadata, EnvelopeEncoder, RowImage};
use outboxd_core::{Error, Template};
pub use snapshot_progress::SnapshotProgress;
pub use truncate_barrier::{TruncateBarrier, is_truncation};

use crate::catalog::{Column, SessionInfo, Table};
use crate::config::ChangeSettings;
use crate::debezium::DebeziumConfig;
use crate::sql::{Dialect, Session};
use crate::{ColumnRole, Config, Result};

/// The captured tables, and the settings that decide how their changes are encoded.
pub struct TableChangeSource {
    /// The tables, sorted by label. The snapshot reads them in this order.
    pub tables: Vec<CapturedTable>,
    /// The `changes` settings.
    pub settings: ChangeSettings,
    /// The database-specific operations.
    pub driver: &'static dyn TableCaptureDriver,
    dialect: &'static Dialect,
    debezium: DebeziumConfig,
    database: Option<String>,
}

/// A table whose changes are published.
pub struct CapturedTable {
    /// The table in the catalog.
    pub table: Table,
    /// `schema.table`, which is also the aggregate type of the table's events.
    pub label: String,
    included_columns: Vec<String>,
    /// Each column's name, and whether the column may be missing.
    excluded_columns: Vec<(String, bool)>,
}

impl TableChangeSource {
    /// The fields that a change event has, and that routing may use.
    pub const EVENT_FIELDS: [ColumnRole; 7] = [
        ColumnRole::Id,
        ColumnRole::EventId,
        ColumnRole::AggregateType,
        ColumnRole::AggregateId,
        ColumnRole::Type,
        ColumnRole::OccurredAt,
        ColumnRole::Payload,
    ];

    /// The `columns_hash` in the stored state. Change events have no columns, so it is constant.
    pub const COLUMNS_HASH: &str = "c94af0cf14591c09";

    /// Finds the tables of `config.changes`, and assigns the included and excluded columns to them.
    pub async fn discover(
        session: &mut Session,
        config: &Config,
        session_info: &SessionInfo,
        driver: &'static dyn TableCaptureDriver,
    ) -> Result<Self> {
        let settings = config.changes.clone().expect("`config.changes` is set");
        let mut tables = Vec::new();
        for name in &settings.tables {
            let build_missing_error = || {
                Error::invalid_config(
                    "changes.tables",
                    format!("{} has no table {name}", config.database),
                    "Correct the name",
                )
                .with_code("table_not_found")
            };
            let table =
                Table::find(session, &config.qualify_table_name(name)).await?.ok_or_else(build_missing_error)?;
            tables.push(CapturedTable {
                label: table.to_string(),
                table,
                included_columns: Vec::new(),
                excluded_columns: Vec::new(),
            });
        }
        tables.sort_by(|left, right| left.label.cmp(&right.label));
        tables.dedup_by(|left, right| left.label == right.label);
        for entry in &settings.include_columns {
            let (captured, column) = resolve_column_entry(&mut tables, entry, "changes.include_columns")?;
            captured.included_columns.push(column.into());
        }
        for entry in &settings.exclude_columns {
            let (captured, column) = resolve_column_entry(&mut tables, entry, "changes.exclude_columns")?;
            captured.excluded_columns.push((column.trim_end_matches('?').into(), column.ends_with('?')));
        }
        Ok(Self {
            tables,
            settings,
            driver,
            dialect: session.dialect,
            debezium: config.debezium.clone(),
            database: session_info.database.clone(),
        })
    }

    /// Fails if a table's rows cannot be identified, or if capturing it would break its writers.
    pub async fn check(&self, session: &mut Session) -> Result<()> {
        for index in 0..self.tables.len() {
            self.driver.check_preconditions(session, &self.tables[index].table, self).await?;
            self.read_table_schema(session, index).await?;
        }
        Ok(())
    }

    /// Reads the current columns and primary key of the table at `index`.
    pub async fn read_table_schema(&self, session: &mut Session, index: usize) -> Result<TableSchema> {
        let CapturedTable { table, included_columns, excluded_columns, .. } = &self.tables[index];
        let mut columns = table.read_columns(session).await?;
        // A typo in a column list, or a renamed column, must not publish a column that was meant to be excluded.
        let required = excluded_columns
            .iter()
            .filter(|(_, is_optional)| !is_optional)
            .map(|(name, _)| (name, "changes.exclude_columns"));
        for (name, setting) in required.chain(included_columns.iter().map(|name| (name, "changes.include_columns"))) {
            if !columns.iter().any(|column| column.name.eq_ignore_ascii_case(name)) {
                let hint = "Correct the name. For a column that was renamed, list the new name, and exclude the old \
                            one as table.column?";
                return Err(Error::invalid_config(setting, format!("{table} has no column {name}"), hint)
                    .with_code("column_not_found"));
            }
        }
        columns.retain(|column| self.driver.is_logged(column));
        let key_names = self.driver.read_primary_key(session, table).await?;
        let key_indexes: Option<Vec<_>> =
            key_names.iter().map(|name| columns.iter().position(|column| column.name == *name)).collect();
        let Some(key_indexes) = key_indexes.filter(|indexes| !indexes.is_empty()) else {
            let message = format!("{table} has no primary key that the log shows, so its rows cannot be identified");
            return Err(Error::needs_operator(
                "missing_primary_key",
                message,
                "Add one, or leave the table out of changes.tables",
            ));
        };
        Ok(TableSchema { key_indexes, columns })
    }

    /// Returns the label of each table.
    pub fn list_labels(&self) -> Vec<String> {
        self.tables.iter().map(|captured| captured.label.clone()).collect()
    }

    /// Returns the label and default topic of each table whose label has characters that are invalid in a topic. They
    /// are replaced with `_`, as Debezium does.
    pub fn list_sanitized_topics(&self) -> impl Iterator<Item = (String, Template)> {
        self.list_labels().into_iter().filter_map(|label| {
            let sanitize = |character: char| {
                if character.is_ascii_alphanumeric() || ".-".contains(character) { character } else { '_' }
            };
            let sanitized: String = label.chars().map(sanitize).collect();
            if sanitized == label {
                return None;
            }
            Some((label, format!("{}.{sanitized}", self.settings.name).parse().ok()?))
        })
    }

    /// Returns lines that describe the source to an operator.
    pub fn describe(&self) -> Vec<String> {
        vec![
            format!("changes of: {}", self.list_labels().join(", ")),
            "progress: a position in the log; rows are never changed".into(),
        ]
    }
}

impl CapturedTable {
    /// Whether `column` is published. `logged_names` are the row's columns, and `current_columns` are the table's now.
    fn is_column_included(&self, column: &str, logged_names: &[&str], current_columns: &[Column]) -> bool {
        let matches_column =
            |name: &String| name == column || name.eq_ignore_ascii_case(column) && !logged_names.contains(&&**name);
        let is_excluded =
            |column: &str| self.excluded_columns.iter().any(|(name, _)| name.eq_ignore_ascii_case(column));
        // A row that lacks an excluded column may have it under an earlier name, which the table no longer has.
        let lacks_excluded =
            current_columns.iter().any(|current| is_excluded(&current.name) && !logged_names.contains(&&*current.name));
        let may_be_excluded_column = lacks_excluded && !current_columns.iter().any(|current| current.name == column);
        (self.included_columns.is_empty() || self.included_columns.iter().any(matches_column))
            && !is_excluded(column)
            && !may_be_excluded_column
    }
}

/// Resolves `entry`, a `table.column` item of `setting`, to its table and its column name.
fn resolve_column_entry<'t, 'e>(
    tables: &'t mut [CapturedTable],
    entry: &'e str,
    setting: &str,
) -> Result<(&'t mut CapturedTable, &'e str)> {
    let (table, column) = entry.rsplit_once('.').unwrap_or(("", entry));
    let matches_table = |captured: &&mut CapturedTable| {
        [&captured.label, &captured.table.name].iter().any(|name| name.eq_ignore_ascii_case(table))
    };
    let mut matching_tables = tables.iter_mut().filter(matches_table);
    match (matching_tables.next(), matching_tables.next()) {
        (Some(captured), None) => Ok((captured, column)),
        _ => Err(Error::invalid_config(
            setting,
            format!("{entry} is not a column of exactly one of changes.tables"),
            "Write table.column, or schema.table.column",
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sql::ColumnType;

    fn build_captured_table(included: &[&str], excluded: &[&str]) -> CapturedTable {
        let table = Table {
            schema: None,
            name: "users".into(),
            sql: "users".into(),
            pipeline_id: "users".into(),
            original_schema: None,
        };
        CapturedTable {
            table,
            label: "shop.users".into(),
            included_columns: included.iter().map(|name| name.to_string()).collect(),
            excluded_columns: excluded.iter().map(|name| (name.to_string(), false)).collect(),
        }
    }

    #[test]
    fn excluded_column_is_omitted_under_its_earlier_name_too() {
        let captured = build_captured_table(&[], &["password"]);
        let current_columns = ["id", "password"].map(|name| Column::new_synthetic(name, ColumnType::Text));
        for logged_name in ["password", "secret"] {
            assert!(captured.is_column_included("id", &["id", logged_name], &current_columns));
            assert!(!captured.is_column_included(logged_name, &["id", logged_name], &current_columns));
        }
    }

    #[test]
    fn included_name_ignores_case_unless_a_column_matches_exactly() {
        let captured = build_captured_table(&["Email"], &[]);
        assert!(captured.is_column_included("email", &["id", "email"], &[]));
        assert!(!captured.is_column_included("id", &["id", "email"], &[]));
        assert!(!captured.is_column_included("email", &["Email", "email"], &[]));
    }
}
