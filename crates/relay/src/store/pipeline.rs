//! Finds the stored state that belongs to a table, also after the table was renamed.
//!
//! State is keyed by a pipeline id, which is the table's name at its first run and never changes. The state row
//! records which table it belongs to.

use serde::{Deserialize, Serialize};

use super::{LastRun, StateTables};
use crate::Result;
use crate::catalog::{Table, hash_columns};
use crate::sql::{Session, Sql, define_row, sql};

/// Precedes the number in the id of a pipeline whose table name was taken.
const SUFFIX_SEPARATOR: char = '~';

/// The table that a state row belongs to.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct RecordedTable {
    /// The table's name at the last run.
    #[serde(rename = "name")]
    pub name: String,
    /// See [`Table::original_schema`].
    #[serde(rename = "first_schema")]
    pub original_schema: Option<String>,
    /// See [`TableChecks::table_id_expression`](crate::sql::TableChecks::table_id_expression).
    #[serde(rename = "id")]
    pub id: Option<i64>,
    /// See [`hash_columns`].
    #[serde(rename = "columns_hash")]
    pub columns_hash: String,
}

/// A row of `outboxd_state`.
pub struct StoredPipeline {
    /// The pipeline id, which is the value of the `outbox` column.
    pub id: String,
    /// The recorded name of the table, or the pipeline id if none is recorded.
    pub table_name: String,
    /// The recorded table id. `None` if there is none, or if it is from another server, where ids differ.
    pub table_id: Option<i64>,
    original_schema: Option<String>,
    columns_hash: Option<String>,
    /// Whether this user lacks the privilege to query the table, and so cannot tell whether it exists.
    pub is_table_hidden: bool,
}

define_row! {
    /// The columns that [`read_pipelines`] selects.
    struct PipelineRow {
        id: String,
        last_run_json: Option<String>,
        is_from_other_server: bool,
        /// The id of the table whose pipeline is being looked up, which is the same in every row.
        current_table_id: Option<i64>,
    }
}

/// Sets the `pipeline_id` and the `original_schema` of `table`. If the table has no state yet, no row has that id.
pub async fn assign_pipeline(session: &mut Session, mut table: Table) -> Result<Table> {
    let (pipelines, table_id) = read_pipelines(session, &table, table.schema.as_deref()).await?;
    if let Some(pipeline) = pipelines.iter().find(|pipeline| table_id.is_some() && pipeline.table_id == table_id) {
        table.pipeline_id.clone_from(&pipeline.id);
        table.original_schema = pipeline.original_schema.clone().or(table.original_schema);
    } else {
        table.pipeline_id = find_pipeline_id_by_name(session, &table, pipelines).await?;
    }
    Ok(table)
}

async fn find_pipeline_id_by_name(
    session: &mut Session,
    table: &Table,
    pipelines: Vec<StoredPipeline>,
) -> Result<String> {
    if let Some(pipeline) = pipelines.iter().find(|pipeline| pipeline.table_name == table.name) {
        return Ok(pipeline.id.clone());
    }
    let new_id = choose_free_id(&table.name, &pipelines);
    let mut orphans = retain_orphans(session, table, pipelines).await?;
    if !orphans.is_empty() {
        let columns_hash = hash_columns(&table.read_columns(session).await?);
        orphans.retain(|orphan| !orphan.is_table_hidden && orphan.columns_hash.as_ref() == Some(&columns_hash));
    }
    match <[StoredPipeline; 1]>::try_from(orphans) {
        Ok([renamed]) => Ok(renamed.id),
        Err(_) => Ok(new_id),
    }
}

/// Returns `table_name`, with a numeric suffix if one of `pipelines` has that id.
fn choose_free_id(table_name: &str, pipelines: &[StoredPipeline]) -> String {
    let suffixed_names = (2..).map(|number| format!("{}{SUFFIX_SEPARATOR}{number}", truncate_name(table_name)));
    let is_free = |id: &String| pipelines.iter().all(|pipeline| pipeline.id != *id);
    std::iter::once(table_name.to_owned())
        .chain(suffixed_names)
        .find(is_free)
        .expect("the sequence of suffixes is infinite")
}

/// Returns the pipelines whose table no longer exists or is hidden, and that could belong to `table` under an earlier
/// name.
pub async fn find_orphans(session: &mut Session, table: &Table) -> Result<Vec<StoredPipeline>> {
    let (pipelines, _) = read_pipelines(session, table, table.schema.as_deref()).await?;
    retain_orphans(session, table, pipelines).await
}

/// Returns the pipelines of other schemas that have the id of `table`, or that have no id and whose table no longer exists.
///
/// Each comes with the table as it was in that schema.
pub async fn find_pipelines_in_other_schemas(
    session: &mut Session,
    table: &Table,
) -> Result<Vec<(Table, StoredPipeline)>> {
    let dialect = session.dialect;
    let Some(template) = dialect.table_checks.former_schemas_query else { return Ok(Vec::new()) };
    let schemas = session.fetch_all::<String>(&sql!(template, name = Sql::bind_text(&table.name))).await?;
    let mut matches = Vec::new();
    for schema in schemas.into_iter().map(Some).filter(|schema| *schema != table.schema) {
        let (pipelines, table_id) = match read_pipelines(session, table, schema.as_deref()).await {
            Err(error) if error.is_transient() => return Err(error),
            // Another application's state may be in a newer format, or be dropped meanwhile.
            result => result.unwrap_or_default(),
        };
        for pipeline in pipelines {
            let former_table = Table::new(dialect, schema.clone(), pipeline.table_name.clone());
            let is_match = match pipeline.table_id {
                Some(id) => Some(id) == table_id,
                None => match former_table.exists(session).await {
                    Err(error) if error.is_transient() => return Err(error),
                    result => matches!(result, Ok(false)),
                },
            };
            if is_match {
                matches.push((Table { pipeline_id: pipeline.id.clone(), ..former_table }, pipeline));
            }
        }
    }
    Ok(matches)
}

/// Returns the pipelines of `schema`, and the id of `table`.
async fn read_pipelines(
    session: &mut Session,
    table: &Table,
    schema: Option<&str>,
) -> Result<(Vec<StoredPipeline>, Option<i64>)> {
    let dialect = session.dialect;
    let state =
        StateTables::for_outbox(dialect, &Table::new(dialect, schema.map(String::from), table.name.clone())).state;
    if !state.exists(session).await? {
        return Ok((Vec::new(), None));
    }
    let query = sql!(
        "SELECT outbox, last_run, {has_moved}, {table_id} FROM {state}",
        has_moved = dialect.state_moved_condition,
        table_id = table.build_check_sql(dialect.table_checks.table_id_expression),
        state = state.sql,
    );
    let rows = match session.fetch_all::<PipelineRow>(&query).await {
        // `StateTables::require_grants` reports this error.
        Err(error) if error.is_permission_denied() => Vec::new(),
        rows => rows?,
    };
    let table_id = rows.last().and_then(|row| row.current_table_id);
    Ok((rows.into_iter().map(decode_pipeline).collect(), table_id))
}

fn decode_pipeline(row: PipelineRow) -> StoredPipeline {
    let recorded = LastRun::parse(row.last_run_json.as_deref()).table;
    StoredPipeline {
        table_name: recorded.as_ref().map_or(row.id.clone(), |table| table.name.clone()),
        table_id: recorded.as_ref().and_then(|table| table.id).filter(|_| !row.is_from_other_server),
        original_schema: recorded.as_ref().and_then(|table| table.original_schema.clone()),
        columns_hash: recorded.map(|table| table.columns_hash),
        is_table_hidden: false,
        id: row.id,
    }
}

async fn retain_orphans(
    session: &mut Session,
    table: &Table,
    mut pipelines: Vec<StoredPipeline>,
) -> Result<Vec<StoredPipeline>> {
    // A valid table id has already shown whether the pipeline is this table's.
    pipelines.retain(|pipeline| pipeline.table_id.is_none() && !pipeline.id.starts_with(crate::config::CHANGES_PREFIX));
    if !pipelines.is_empty() && table.has_pending_index(session).await? {
        // The table was created under this name, so only a pipeline that started with this name can match.
        pipelines.retain(|pipeline| pipeline.id.split(SUFFIX_SEPARATOR).next() == Some(&table.name));
    }
    if pipelines.is_empty() {
        return Ok(pipelines);
    }
    let existing_names = table.list_sibling_names(session).await?;
    let mut orphans = Vec::new();
    for pipeline in pipelines.into_iter().filter(|pipeline| !existing_names.contains(&pipeline.table_name)) {
        // A catalog may omit the tables that this user may not read, so only a query proves that one is missing.
        let query = sql!(
            "SELECT 1 FROM {table} WHERE FALSE",
            table = table.get_sibling(session.dialect, &pipeline.table_name).sql
        );
        match session.fetch_optional::<()>(&query).await {
            Err(error) if error.is_transient() => return Err(error),
            Err(error) => orphans.push(StoredPipeline { is_table_hidden: error.is_permission_denied(), ..pipeline }),
            // A name that can be queried and is not a table is a view, which may be an alias for the renamed table.
            Ok(_) => orphans.push(pipeline),
        }
    }
    Ok(orphans)
}

/// Truncates `name` so that a suffix still fits in the 64 characters of the key column.
fn truncate_name(name: &str) -> &str {
    const MAX_NAME_BYTES: usize = 56;
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_row(id: &str) -> PipelineRow {
        PipelineRow { id: id.into(), last_run_json: None, is_from_other_server: false, current_table_id: None }
    }

    #[test]
    fn taken_id_gets_the_first_free_suffix() {
        let pipelines = ["outbox", "outbox~2", "outbox~4"].map(build_row).map(decode_pipeline);
        assert_eq!(choose_free_id("events", &pipelines), "events");
        assert_eq!(choose_free_id("outbox", &pipelines), "outbox~3");
    }

    #[test]
    fn long_name_is_truncated_at_a_character_boundary_before_the_suffix() {
        let prefix = "a".repeat(55);
        let name = format!("{prefix}étable");
        assert_eq!(choose_free_id(&name, &[]), name);
        assert_eq!(choose_free_id(&name, &[decode_pipeline(build_row(&name))]), format!("{prefix}~2"));
    }

    #[test]
    fn table_id_from_another_server_is_ignored() {
        for (is_from_other_server, expected_id) in [(false, Some(5)), (true, None)] {
            let last_run_json = Some(r#"{"table":{"name":"renamed","first_schema":"shop","id":5}}"#.into());
            let pipeline = decode_pipeline(PipelineRow { last_run_json, is_from_other_server, ..build_row("outbox") });
            assert_eq!(pipeline.table_id, expected_id);
            assert_eq!(pipeline.table_name, "renamed");
            assert_eq!(pipeline.original_schema.as_deref(), Some("shop"));
        }
    }
}
