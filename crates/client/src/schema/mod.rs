//! The SQL templates that `outboxd init` uses, with placeholders for the names of tables and indexes.
//!
//! [`Outbox::schema`](crate::Outbox::schema) and [`Inbox::schema`](crate::Inbox::schema) give SQL that is ready to run.

use crate::Dialect;
use crate::table::{Table, quote_identifier};

/// The default name of the inbox table.
pub const DEFAULT_INBOX_TABLE: &str = "outboxd_inbox";
/// The name of the table that [`get_locks_template`] defines.
pub const LOCKS_TABLE: &str = "outboxd_locks";

/// Returns the template of the outbox table.
pub const fn get_outbox_template(dialect: Dialect) -> &'static str {
    match dialect {
        Dialect::Postgres => include_str!("outbox.postgres.sql"),
        Dialect::MySql => include_str!("outbox.mysql.sql"),
        Dialect::Sqlite => include_str!("outbox.sqlite.sql"),
    }
}

/// Returns the template of the inbox table.
pub const fn get_inbox_template(dialect: Dialect) -> &'static str {
    match dialect {
        Dialect::Postgres => include_str!("inbox.postgres.sql"),
        Dialect::MySql => include_str!("inbox.mysql.sql"),
        Dialect::Sqlite => include_str!("inbox.sqlite.sql"),
    }
}

/// Returns the template of a table with one row to lock per key, if `dialect` has no transaction-scoped advisory lock.
pub const fn get_locks_template(dialect: Dialect) -> Option<&'static str> {
    if matches!(dialect, Dialect::MySql) { Some(include_str!("locks.mysql.sql")) } else { None }
}

/// The triggers that make id order the commit order for each key. SQLite has one writer at a time, and needs none.
///
/// Its placeholders are `{table}`, `{schema}` (quoted and followed by a dot, or empty), `{table_literal}` and
/// `{schema_literal}` (string literals), and one for each of [`TRIGGER_OBJECTS`].
pub const fn get_trigger_template(dialect: Dialect) -> Option<&'static str> {
    match dialect {
        Dialect::Postgres => Some(include_str!("trigger.postgres.sql")),
        Dialect::MySql => Some(include_str!("trigger.mysql.sql")),
        Dialect::Sqlite => None,
    }
}

/// The template that follows [`get_trigger_template`] for a PostgreSQL outbox that has an `xid` column.
pub const XID_TRIGGER_TEMPLATE: &str = include_str!("xid_trigger.postgres.sql");

/// The table and triggers that [`get_trigger_template`] creates on MySQL. Each is named `PREFIX_OBJECT`.
pub const TRIGGER_OBJECTS: [&str; 6] = ["ids", "read_id", "lock_key", "draw_id", "delete_id", "assign_id"];

/// Leaves room for the prefix and suffixes within MySQL's 64 characters.
const MAX_TABLE_NAME_BYTES_IN_PREFIX: usize = 40;

/// The prefix of the names of [`TRIGGER_OBJECTS`] for the outbox `table_name`.
pub fn build_trigger_prefix(table_name: &str) -> String {
    format!("outboxd_{}", &table_name[..table_name.floor_char_boundary(MAX_TABLE_NAME_BYTES_IN_PREFIX)])
}

/// Returns the name of the index of pending rows for the outbox `table_name`, truncated to fit every database's
/// identifier limit.
pub fn build_pending_index_name(table_name: &str) -> String {
    // With the suffix, this is PostgreSQL's limit of 63 bytes.
    const MAX_PREFIX_BYTES: usize = 55;
    format!("{}_pending", &table_name[..table_name.floor_char_boundary(MAX_PREFIX_BYTES)])
}

/// Returns the name of the index by claim time for the inbox `table_name`.
pub fn build_age_index_name(table_name: &str) -> String {
    format!("{table_name}_age")
}

/// The script that creates the triggers of the outbox `table`.
pub(crate) fn build_trigger_script(table: &Table, dialect: Dialect) -> String {
    let mut script = get_trigger_template(dialect).unwrap_or_default().to_owned();
    if dialect == Dialect::Postgres {
        script += XID_TRIGGER_TEMPLATE;
    }
    let prefix = build_trigger_prefix(&table.name);
    for object in TRIGGER_OBJECTS {
        script = script.replace(&format!("{{{object}}}"), &quote_identifier(&format!("{prefix}_{object}"), dialect));
    }
    let quote_literal = |text: &str| format!("'{}'", text.replace('\'', "''"));
    let schema = table.schema.as_deref();
    script
        .replace("{schema}", &schema.map(|schema| quote_identifier(schema, dialect) + ".").unwrap_or_default())
        .replace("{schema_literal}", &schema.map_or("NULL".into(), quote_literal))
        .replace("{table_literal}", &quote_literal(&table.name))
        .replace("{table}", &table.to_sql(dialect))
}

/// Replaces the table and index placeholders of `template` with the quoted names for `table`.
pub(crate) fn render_template(template: &str, table: &Table, dialect: Dialect) -> String {
    template
        .replace("{index}", &quote_identifier(&build_pending_index_name(&table.name), dialect))
        .replace("{age_index}", &quote_identifier(&build_age_index_name(&table.name), dialect))
        .replace("{table}", &table.to_sql(dialect))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pending_index_name_is_truncated_at_a_character_boundary() {
        assert_eq!(build_pending_index_name("outbox"), "outbox_pending");
        assert_eq!(build_pending_index_name(&"a".repeat(63)), format!("{}_pending", "a".repeat(55)));
        assert_eq!(build_pending_index_name(&"주".repeat(21)), format!("{}_pending", "주".repeat(18)));
    }
}
