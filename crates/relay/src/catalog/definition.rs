//! The table's definition at the time of discovery, so that a running relay notices a change.

use outboxd_core::Error;
use xxhash_rust::xxh3::xxh3_64;

use super::{Column, Table};
use crate::Result;
use crate::sql::table_checks::RowSecurity;
use crate::sql::{Session, Sql, sql};

/// What a relay assumes about the outbox table.
pub struct TableDefinition {
    /// See [`hash_columns`].
    pub columns_hash: String,
    /// A condition that is false, or fails, once the table has changed or may hide rows. Each read evaluates it.
    pub guard: Sql,
}

impl TableDefinition {
    /// Whether both describe the same table, with the same columns and primary key.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.columns_hash == other.columns_hash && self.guard.to_string() == other.guard.to_string()
    }
}

/// Hashes the columns' names and types, and which of them are in the primary key. The result is stored.
pub fn hash_columns(columns: &[Column]) -> String {
    let mut description = String::new();
    for column in columns {
        description += &format!("{}\0{}\0{}\0", column.name, column.declared_type, column.is_primary_key);
    }
    format!("{:016x}", xxh3_64(description.as_bytes()))
}

impl Table {
    /// Fills the `{table}`, `{name}` and `{plain_name}` of a template of [`TableChecks`](crate::sql::TableChecks).
    pub fn build_check_sql(&self, template: &'static str) -> Sql {
        sql!(
            template,
            table = &self.sql,
            name = Sql::bind_text(self.sql.to_string()),
            plain_name = Sql::bind_text(&self.name)
        )
    }

    /// Returns a condition that holds if row-level security lets this session apply each of `commands` to every row.
    pub fn build_policy_check(&self, row_security: &RowSecurity, commands: &[&'static str]) -> Sql {
        let name = Sql::bind_text(self.sql.to_string());
        Sql::join(
            commands
                .iter()
                .map(|command| sql!(row_security.all_rows_visible_condition, name = &name, command = *command)),
            " AND ",
        )
    }

    /// Whether the table has the index of pending rows that `init` creates or recommends for the table's current name.
    pub async fn has_pending_index(&self, session: &mut Session) -> Result<bool> {
        let query = sql!(
            session.dialect.table_checks.index_exists_query,
            schema = Sql::bind_optional_text(self.schema.as_ref()),
            name = Sql::bind_text(&self.name),
            index = Sql::bind_text(self.get_index_name()),
        );
        Ok(session.fetch_optional::<()>(&query).await?.is_some())
    }

    /// Returns a name for this table's index of pending rows that no other index has. A renamed table keeps its index.
    pub async fn choose_index_name(&self, session: &mut Session) -> Result<Sql> {
        let dialect = session.dialect;
        let mut name = self.get_index_name();
        let mut suffix = 1;
        while let Some(template) = dialect.table_checks.index_name_taken_query {
            let query =
                sql!(template, schema = Sql::bind_optional_text(self.schema.as_ref()), index = Sql::bind_text(&name));
            if session.fetch_optional::<()>(&query).await?.is_none() {
                break;
            }
            suffix += 1;
            name = format!("{}{suffix}", self.get_index_name());
        }
        Ok(Sql::quote_identifier(&name, dialect.identifier_quote))
    }

    /// Returns the error for a table that was dropped or renamed while the relay was running.
    pub fn build_missing_error(&self) -> Error {
        Error::needs_operator(
            "table_not_found",
            format!("{self} does not exist any more"),
            "If it was renamed, start the relay with the new name, or rename it back. Either continues from \
             the stored state",
        )
    }

    /// Returns a condition that holds while the table keeps its present definition.
    ///
    /// Call it before reading the columns, so that a change between the two makes the condition false.
    pub async fn read_definition_guard(&self, session: &mut Session) -> Result<Sql> {
        let checks = &session.dialect.table_checks;
        let query = self.build_check_sql(checks.definition_query);
        match session.fetch_with(&query, |cells| Ok((checks.build_guard)(&self.sql, cells))).await {
            // The precondition checks report the missing grant. Commands such as `status` can do without it.
            Err(error) if error.is_permission_denied() => Ok("TRUE".into()),
            guards => Ok(guards?.into_iter().next().unwrap_or("FALSE".into())),
        }
    }
}

/// Returns a condition that holds while row-level security hides no row of `tables` from this session.
pub async fn read_visibility_guard(session: &mut Session, tables: &[&Table]) -> Result<Sql> {
    let Some(row_security) = &session.dialect.table_checks.row_security else { return Ok("TRUE".into()) };
    let is_inactive =
        Sql::join(tables.iter().map(|table| table.build_check_sql(row_security.inactive_condition)), " AND ");
    let query = sql!("SELECT {is_inactive}", is_inactive = &is_inactive);
    // The usual case gets the condition that is cheaper to plan.
    if session.fetch_one::<bool>(&query).await? {
        return Ok(is_inactive);
    }
    let build_check = |table: &&Table| table.build_policy_check(row_security, &row_security.command_codes[..1]);
    Ok(Sql::join(tables.iter().map(build_check), " AND "))
}
