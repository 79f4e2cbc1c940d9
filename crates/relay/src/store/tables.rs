//! The names of outboxd's own tables, and the checks that they exist and are accessible.

use outboxd_core::Error;

use super::LastRun;
use crate::Result;
use crate::catalog::Table;
use crate::outbox::Transition;
use crate::pipeline::Pipeline;
use crate::sql::{Dialect, Session, Sql, sql};

/// outboxd's own tables. They are in the outbox's schema, and are shared by every outbox there.
pub struct StateTables {
    /// `outboxd_state`, which has the lease and the progress of each outbox.
    pub state: Table,
    /// `outboxd_held`, which has the held events.
    pub held: Table,
    /// `outboxd_discarded`, the record of discards. Format 1 lacks it, and a relay needs no grant on it.
    pub discarded: Table,
    /// The value of the `outbox` column of these tables, which is the pipeline id.
    pub outbox_key: Sql,
}

impl StateTables {
    /// Returns the tables in the schema of `outbox`.
    pub fn for_outbox(dialect: &Dialect, outbox: &Table) -> Self {
        let state = outbox.get_sibling(dialect, "outboxd_state");
        let held = outbox.get_sibling(dialect, "outboxd_held");
        let discarded = outbox.get_sibling(dialect, "outboxd_discarded");
        Self { state, held, discarded, outbox_key: Sql::bind_text(&outbox.pipeline_id) }
    }

    /// Each required table, with the script that creates it.
    ///
    /// The script of `outboxd_state` also creates `outboxd_discarded`, so a format 1 database never gets it this way.
    pub fn build_create_scripts(&self, dialect: &Dialect) -> [(Table, Sql); 2] {
        let create_discarded = sql!(dialect.create_discarded, table = &self.discarded.sql);
        let create_state = sql!(dialect.create_state, table = &self.state.sql);
        [
            (self.state.clone(), Sql::join([create_discarded, create_state], "\n")),
            (self.held.clone(), sql!(dialect.create_held, table = &self.held.sql)),
        ]
    }

    /// The script that adds `outboxd_discarded` to a format 1 database. It can be run again.
    ///
    /// It gives each outbox a row with `seq` 0, whose time says that earlier discards may be missing from the record.
    pub fn build_discarded_upgrade_script(&self, dialect: &Dialect) -> Sql {
        let table = &self.discarded.sql;
        let create_table = sql!(dialect.create_discarded, table);
        let template = "INSERT INTO {table} (outbox, seq, row_id, event_id, discarded_at)\n\
                        SELECT s.outbox, 0, '', '', {now} FROM {state} s\n\
                        LEFT JOIN {table} d ON d.outbox = s.outbox WHERE d.outbox IS NULL;\n";
        let insert_start_times = sql!(template, table, now = dialect.current_time_micros, state = &self.state.sql);
        Sql::join([create_table, insert_start_times], "\n")
    }

    /// Returns the format that the state table's columns have.
    pub async fn read_format_version(&self, session: &mut Session) -> Result<i64> {
        let columns = self.state.read_columns(session).await?;
        Ok(if columns.iter().any(|column| column.name == "deferred_marks") { 2 } else { 1 })
    }

    /// Fails if only the held table is missing. An empty replacement would hide the loss of its events.
    pub async fn require_held_table_if_in_use(&self, session: &mut Session) -> Result<()> {
        let Self { state, held, .. } = self;
        if held.exists(session).await? || !state.exists(session).await? {
            return Ok(());
        }
        let query = sql!("SELECT last_run FROM {state}", state = &state.sql);
        let last_runs = session.fetch_all::<Option<String>>(&query).await?;
        if !last_runs.iter().any(|json| LastRun::parse(json.as_deref()).has_run()) {
            return Ok(());
        }
        Err(Error::needs_operator(
            "held_table_not_found",
            format!(
                "{state} is in use, but there is no table {held} that this user can see, so held events may be lost"
            ),
            format!(
                "Grant access to {held}, or restore it from a backup. If it was dropped, drop {state} too and run \
                 `outboxd init`. Events may then be repeated, and on a table that `init` did not create, the held ones \
                 are lost unless you make their rows pending"
            ),
        ))
    }

    /// Fails if a required table is missing. The hint has the SQL that creates it.
    pub async fn require_tables(&self, session: &mut Session) -> Result<()> {
        let mut missing_names = Vec::new();
        let mut scripts = String::new();
        for (table, script) in self.build_create_scripts(session.dialect) {
            if !table.exists(session).await? {
                missing_names.push(table.to_string());
                scripts += &format!("\n{script}");
            }
        }
        if missing_names.is_empty() {
            return Ok(());
        }
        self.require_held_table_if_in_use(session).await?;
        let hint = format!(
            "If the outbox was moved from another schema, move these tables with it. \
             If it is new, run `outboxd init` with the same options, or this SQL:\n{}",
            scripts.trim_end()
        );
        Err(Error::needs_operator(
            "state_table_not_found",
            format!("there is no table {} that this user can see", missing_names.join(" or ")),
            hint,
        ))
    }

    /// Runs each kind of statement on zero rows, so that no event is published that could not be settled.
    pub async fn require_grants(&self, session: &mut Session, pipeline: &Pipeline) -> Result<()> {
        let columns =
            pipeline.get_outbox().map_or_else(|| Sql::from("*"), |outbox| outbox.row_decoder.get_select_list());
        let build_select =
            |table: &Table| sql!("SELECT {columns} FROM {table} WHERE 1 = 0", columns = &columns, table = &table.sql);
        let mut statements: Vec<Sql> = pipeline.list_source_tables().into_iter().map(build_select).collect();
        let build_update = |transition| pipeline.get_progress()?.build_transition_statement(transition, "1 = 0".into());
        statements.extend([Transition::Published, Transition::Held].into_iter().filter_map(build_update));
        let insert = "INSERT INTO {table} SELECT * FROM {table} WHERE 1 = 0";
        for table in [&self.state.sql, &self.held.sql] {
            statements.extend([sql!(insert, table), sql!("UPDATE {table} SET outbox = outbox WHERE 1 = 0", table)]);
        }
        statements.push(sql!("DELETE FROM {table} WHERE 1 = 0", table = &self.held.sql));
        for statement in statements {
            session.execute(&statement).await.map_err(|error| self.add_grants_hint(error, pipeline))?;
        }
        Ok(())
    }

    /// Converts a permission error to one whose hint lists the grants that the relay needs. Returns other errors as is.
    pub fn add_grants_hint(&self, error: Error, pipeline: &Pipeline) -> Error {
        let Some(user) = pipeline.session_info.user.as_ref().filter(|_| error.is_permission_denied()) else {
            return error;
        };
        let update_privilege = if pipeline.has_marker_column() && !pipeline.is_read_only() { ", UPDATE" } else { "" };
        let source_privileges =
            format!("SELECT{update_privilege}{}", if pipeline.deletes_rows() { ", DELETE" } else { "" });
        let state_grants = [(&self.state, "SELECT, INSERT, UPDATE"), (&self.held, "SELECT, INSERT, UPDATE, DELETE")];
        let grants = pipeline
            .list_source_tables()
            .into_iter()
            .map(|table| (table, source_privileges.as_str()))
            .chain(state_grants);
        let grants: Vec<String> =
            grants.map(|(table, privileges)| format!("GRANT {privileges} ON {} TO {user};", table.sql)).collect();
        Error::needs_operator(
            error.code(),
            error.message(),
            format!("The relay needs these grants:\n\n{}", grants.join("\n")),
        )
    }
}
