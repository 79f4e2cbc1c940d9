//! Queries a server's binlog settings and status.

use std::time::Duration;

use outboxd_core::Error;

use super::position::{FilePosition, TransactionBoundary};
use super::statement::TableFilter;
use crate::Result;
use crate::databases::hosting::HostingProvider;
use crate::databases::mysql::risks::detect_hosting;
use crate::pipeline::Pipeline;
use crate::sql::{Cell, FromRow, Session, Sql, define_row, sql};

/// The first MySQL version on which outboxd uses `SHOW REPLICA STATUS` and `SHOW BINARY LOG STATUS`.
const RENAMED_STATEMENTS_VERSION: (u32, u32) = (8, 2);

/// The properties of a server that determine how its binlog is read.
pub struct ServerInfo {
    /// `server_uuid` on MySQL, or `server_id` on MariaDB. A file position is valid only on the server with the same id.
    pub id: String,
    /// The index of the server's host in the URL.
    pub host_index: usize,
    /// Whether the server is MariaDB.
    pub is_mariadb: bool,
    /// Whether every transaction gets a GTID.
    pub has_gtids: bool,
    /// Whether commits become visible in binlog order.
    pub orders_commits: bool,
    /// Whether the transactions that the server applies as a replica are written to its binlog.
    pub logs_replicated_updates: bool,
    /// The source tables, and how the server compares their names.
    pub table_filter: TableFilter,
    /// The connect and read timeout of a binlog connection.
    pub binlog_timeout: Duration,
    user: String,
    version: (u32, u32),
    is_binlog_enabled: bool,
    binlog_format: String,
}

define_row! {
    struct ServerVariables {
        version: String,
        is_binlog_enabled: bool,
        binlog_format: String,
        ignores_case: bool,
        server_id: String,
    }
}

define_row! {
    /// The columns of the binlog status that MySQL and MariaDB have in common. A filter that is not set is empty or NULL.
    struct BinlogStatusRow {
        file: String,
        offset: i64,
        included_schemas: Option<String>,
        ignored_schemas: Option<String>,
    }
}

impl BinlogStatusRow {
    /// Whether `binlog-do-db` and `binlog-ignore-db` let the server log `schema`.
    fn is_schema_logged(&self, schema: &str) -> bool {
        let is_listed_in = |list: &str| list.split(',').any(|listed| listed == schema);
        match self.included_schemas.as_deref() {
            None | Some("") => !self.ignored_schemas.as_deref().is_some_and(is_listed_in),
            Some(included_schemas) => is_listed_in(included_schemas),
        }
    }
}

impl ServerInfo {
    /// Queries the server that `session` is connected to.
    pub async fn read(session: &mut Session, pipeline: &Pipeline) -> Result<Self> {
        let host_index = session.get_host_index();
        let common_query = "SELECT version(), @@log_bin, @@global.binlog_format, @@lower_case_table_names, @@server_id";
        let ServerVariables { version, is_binlog_enabled, binlog_format, ignores_case, server_id } =
            session.fetch_one(&common_query.into()).await?;
        let mut version_numbers = version.split('.').map(|number| number.parse().unwrap_or(0));
        let tables = pipeline
            .list_source_tables()
            .into_iter()
            .map(|table| (table.schema.clone().unwrap_or_default(), table.name.clone()));
        let mut server = Self {
            id: server_id,
            host_index,
            is_mariadb: version.contains("MariaDB"),
            has_gtids: true,
            orders_commits: true,
            logs_replicated_updates: true,
            table_filter: TableFilter {
                tables: tables.collect(),
                former_name: None,
                ignores_case,
                captures_changes: pipeline.get_changes().is_some(),
            },
            binlog_timeout: pipeline.tuning.binlog_timeout,
            user: pipeline.session_info.user.clone().unwrap_or_default(),
            version: (version_numbers.next().unwrap_or(0), version_numbers.next().unwrap_or(0)),
            is_binlog_enabled,
            binlog_format,
        };
        let updates_query = "SHOW GLOBAL VARIABLES WHERE variable_name IN ('log_slave_updates', 'log_replica_updates')";
        if let Some(((), is_on)) = session.fetch_optional::<((), bool)>(&updates_query.into()).await? {
            server.logs_replicated_updates = is_on;
        }
        if !server.is_mariadb {
            let query = "SELECT @@server_uuid, @@global.gtid_mode = 'ON', @@binlog_order_commits".into();
            (server.id, server.has_gtids, server.orders_commits) =
                session.fetch_one::<(String, bool, bool)>(&query).await?;
        }
        Ok(server)
    }

    /// Fails unless the binlog is enabled and `binlog_format` is `ROW`.
    pub async fn require_settings(&self, session: &mut Session) -> Result<()> {
        if self.is_binlog_enabled && self.binlog_format == "ROW" {
            return Ok(());
        }
        let hosting = detect_hosting(session).await?;
        if !self.is_binlog_enabled {
            let hint = match hosting {
                HostingProvider::Rds => {
                    "Enable automated backups, or on Aurora set binlog_format to ROW in the cluster's parameter group and reboot"
                }
                HostingProvider::CloudSql => "Enable point-in-time recovery for the Cloud SQL instance",
                HostingProvider::Azure | HostingProvider::SelfHosted => {
                    "Start the server with --log-bin --binlog-format=ROW"
                }
            };
            return Err(Error::needs_operator("binlog_disabled", "the server has no binlog", hint));
        }
        let message =
            format!("the server's binlog_format is {}, which leaves rows out of the binlog", self.binlog_format);
        let self_hosted_hint = "SET GLOBAL binlog_format = 'ROW'; put that in its configuration too";
        let hint = hosting.describe_parameter_change("binlog_format", "ROW", self_hosted_hint)
            + ", and reconnect the application";
        Err(Error::needs_operator("binlog_format_not_row", message, hint))
    }

    /// Returns the statement that shows the replication status on this MySQL version.
    pub fn get_replica_status_query(&self) -> &'static str {
        if self.version < RENAMED_STATEMENTS_VERSION { "SHOW SLAVE STATUS" } else { "SHOW REPLICA STATUS" }
    }

    /// Returns the current end of the binlog, without GTIDs.
    pub async fn read_end_position(&self, session: &mut Session) -> Result<FilePosition> {
        Ok(self.read_binlog_status(session).await?.0)
    }

    /// Returns the current end of the binlog, with its GTID set if the server has GTIDs.
    pub async fn read_end_boundary(&self, session: &mut Session) -> Result<TransactionBoundary> {
        let (position, mut gtids) = self.read_binlog_status(session).await?;
        if self.is_mariadb {
            let file = Sql::bind_text(&*position.file);
            let offset = position.offset.cast_signed();
            let query = sql!("SELECT binlog_gtid_pos({file}, {offset})", file, offset);
            gtids = session.fetch_one::<Option<String>>(&query).await?;
        }
        Ok(TransactionBoundary {
            position,
            gtids: gtids.filter(|_| self.has_gtids).and_then(|text| text.try_into().ok()),
        })
    }

    /// Returns the name and size in bytes of each binlog file.
    pub async fn list_binlog_files(&self, session: &mut Session) -> Result<Vec<(String, u64)>> {
        let files = session
            .fetch_all::<(String, i64)>(&"SHOW BINARY LOGS".into())
            .await
            .map_err(|error| self.add_grant_hint(error))?;
        Ok(files.into_iter().map(|(name, size)| (name, size.cast_unsigned())).collect())
    }

    /// Returns the statement that grants this user the privileges to read the binlog.
    pub fn build_grant_statement(&self) -> String {
        format!("GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {};", self.user)
    }

    async fn read_binlog_status(&self, session: &mut Session) -> Result<(FilePosition, Option<String>)> {
        let query = if self.is_mariadb || self.version < RENAMED_STATEMENTS_VERSION {
            "SHOW MASTER STATUS"
        } else {
            "SHOW BINARY LOG STATUS"
        };
        let parse_row = |cells: &[Cell<'_>]| -> Result<_> {
            /// The column `Executed_Gtid_Set`, which MariaDB may lack.
            const GTID_SET_INDEX: usize = 4;
            let status = BinlogStatusRow::from_row(cells)?;
            let is_logged = self.table_filter.tables.iter().all(|(schema, _)| status.is_schema_logged(schema));
            let position =
                FilePosition { file: status.file.into(), file_created_at: None, offset: status.offset.cast_unsigned() };
            Ok(is_logged.then(|| (position, cells.get(GTID_SET_INDEX).and_then(|gtids| gtids.to_text()))))
        };
        let statuses =
            session.fetch_with(&query.into(), parse_row).await.map_err(|error| self.add_grant_hint(error))?;
        statuses.into_iter().next().flatten().ok_or_else(|| {
            let message = format!("the server leaves {} out of its binlog", self.table_filter.tables[0].0);
            Error::needs_operator(
                "schema_not_logged",
                message,
                "Change its binlog-do-db or binlog-ignore-db, and restart it",
            )
        })
    }

    fn add_grant_hint(&self, error: Error) -> Error {
        if error.is_permission_denied() {
            Error::needs_operator("missing_replication_privilege", error.message(), self.build_grant_statement())
        } else {
            error
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn included_schemas_take_precedence_over_ignored_schemas() {
        for (included, ignored, expected) in
            [("", "", true), ("", "crm,shop", false), ("", "shop2", true), ("crm", "", false), ("shop", "shop", true)]
        {
            let status = BinlogStatusRow {
                file: "binlog.000001".into(),
                offset: 4,
                included_schemas: Some(included.into()),
                ignored_schemas: Some(ignored.into()),
            };
            assert_eq!(status.is_schema_logged("shop"), expected, "included {included:?}, ignored {ignored:?}");
        }
    }
}
