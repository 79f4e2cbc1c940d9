//! Finds the pipeline that the settings name, with its driver's capabilities and its stored state.

use std::sync::Arc;

use outboxd_core::Error;

use crate::catalog::{SessionInfo, Table, TableDefinition, hash_columns, read_visibility_guard};
use crate::changes::TableChangeSource;
use crate::outbox::{Anomalies, Outbox, OutboxParts, PreviousRun, TimestampCodec, build_payload_not_text_error};
use crate::pipeline::{Pipeline, PipelineSource};
use crate::sql::{Session, Sql};
use crate::store::{LastRun, StateTables, assign_pipeline, read_cdc_checkpoint, read_last_run};
use crate::{AfterPublish, Capture, Config, Finding, Result, TextPayload, databases};

/// The first step of every start-up: where a pipeline's state is stored, and what its last run recorded.
///
/// The stored settings decide how the table is read, so a caller applies them before [`Self::discover`].
pub struct PipelineLocation {
    session_info: SessionInfo,
    table: Table,
    /// The settings of the last leader.
    pub last_run: LastRun,
}

impl PipelineLocation {
    /// Finds the pipeline of `config`. Fails if its outbox table is missing.
    pub async fn find(session: &mut Session, config: &Config) -> Result<Self> {
        let session_info = SessionInfo::read(session).await?;
        let table = match config.changes {
            Some(_) => Some(Table::from_name(session.dialect, &session_info, &config.get_qualified_table())),
            None => find_outbox_table(session, config).await?,
        };
        let Some(table) = table else {
            let name = config.get_qualified_table();
            let hint = match &*Table::list_outbox_candidates(session, &name).await? {
                [] => "Name the outbox with --table, or create one with `outboxd init`".into(),
                names => format!("Name the outbox with --table; there is {}", Finding::format_truncated_list(names)),
            };
            return Err(Error::needs_operator(
                "table_not_found",
                format!("{} has no table {name}", config.database),
                hint,
            ));
        };
        let last_run = read_last_run(session, &table).await?;
        Ok(Self { session_info, table, last_run })
    }

    /// Returns `config` with the stored capture settings, so that a command does not need them as options.
    pub async fn apply_stored_capture_settings(&self, session: &mut Session, config: &Config) -> Result<Config> {
        let mut config = config.clone();
        if let Some(cdc_checkpoint) = read_cdc_checkpoint(session, &self.table).await? {
            if cdc_checkpoint.is_in_use() {
                config.adopted = cdc_checkpoint.adopted_slot;
            }
            config.capture = Some(Capture::Cdc);
            config.after_publish =
                cdc_checkpoint.is_sole_progress_record.then_some(AfterPublish::Keep).or(config.after_publish);
        }
        Ok(config)
    }

    /// Fills in the last relay's capture mode if `config` has none. A forgotten flag must not drop a replication slot.
    pub async fn resolve_capture(&self, session: &mut Session, config: &Config) -> Result<Config> {
        let stored = self.apply_stored_capture_settings(session, config).await?;
        Ok(match config.capture {
            Some(_) => Config { adopted: stored.adopted, ..config.clone() },
            None => Config { after_publish: config.after_publish.or(stored.after_publish), ..stored },
        })
    }

    /// Builds the pipeline, which reports to `anomalies`. Fails if its table cannot be read without further settings.
    pub async fn discover(self, session: &mut Session, config: &Config, anomalies: Arc<Anomalies>) -> Result<Pipeline> {
        let Self { session_info, table, last_run } = self;
        let log = databases::find_cdc_log(config)?;
        let has_run = last_run.has_run();

        let (source, columns_hash, definition_guard) = if config.changes.is_some() {
            let driver = log.expect("`Config::with_changes` selects CDC").get_capture_driver();
            let changes = TableChangeSource::discover(session, config, &session_info, driver).await?;
            validate_change_settings(session, config, &table)?;
            (
                PipelineSource::TableChanges(Box::new(changes)),
                TableChangeSource::COLUMNS_HASH.to_owned(),
                Sql::from("TRUE"),
            )
        } else {
            // The guard is read first, so that it also detects a change between the two reads.
            let definition_guard = table.read_definition_guard(session).await?;
            let columns = table.read_columns(session).await?;
            let parts = OutboxParts {
                table: table.clone(),
                columns: &columns,
                user: session_info.user.clone(),
                cursor: databases::find_driver(&config.database)?.get_cursor(),
                previous_run: PreviousRun { has_run, status_values: last_run.status },
                anomalies: anomalies.clone(),
            };
            let outbox = Outbox::build(session, config, parts).await?;
            (PipelineSource::Outbox(Arc::new(outbox)), hash_columns(&columns), definition_guard)
        };
        let held_table = StateTables::for_outbox(session.dialect, &table).held;
        let scanned_tables = match &source {
            PipelineSource::Outbox(outbox) if !outbox.relies_on_log() => vec![&held_table, &table],
            _ => vec![&held_table],
        };
        let visibility_guard = read_visibility_guard(session, &scanned_tables).await?;
        let name_parts = session_info.database.iter().chain(&table.schema).chain([&table.pipeline_id]);
        let default_name = name_parts.cloned().collect::<Vec<_>>().join(".");
        Ok(Pipeline {
            table,
            session_info,
            name: config.name.clone().unwrap_or_else(|| default_name.clone()),
            default_name,
            definition: TableDefinition {
                columns_hash,
                guard: Sql::join([definition_guard, visibility_guard], " AND "),
            },
            anomalies,
            has_run,
            is_cdc: config.capture == Some(Capture::Cdc),
            adopted_slot: config.adopted.clone(),
            max_event_bytes: config.get_max_event_bytes(),
            tuning: config.tuning,
            source,
        })
    }
}

/// Returns the pipeline of `config`, to which it applies no stored settings.
pub async fn discover_pipeline(session: &mut Session, config: &Config) -> Result<Pipeline> {
    let location = PipelineLocation::find(session, config).await?;
    location.discover(session, config, Arc::default()).await
}

/// Fails if the URL's time zone is invalid, or if `text_payload` cannot apply to the change events of `table`.
fn validate_change_settings(session: &Session, config: &Config, table: &Table) -> Result<()> {
    TimestampCodec::new(session.dialect, config, false)?;
    if matches!(config.text_payload, Some(TextPayload::LargeObject)) {
        return Err(build_payload_not_text_error(table));
    }
    Ok(())
}

/// Returns the outbox's table with its pipeline id, or `None` if it does not exist.
pub async fn find_outbox_table(session: &mut Session, config: &Config) -> Result<Option<Table>> {
    let name = config.get_qualified_table();
    if config.changes.is_some() {
        return Ok(Some(Table::from_name(session.dialect, &SessionInfo::read(session).await?, &name)));
    }
    match Table::find(session, &name).await? {
        Some(table) => assign_pipeline(session, table).await.map(Some),
        None => Ok(None),
    }
}

/// Tests of row decoding that need a driver's dialect, which the module `outbox` may not depend on.
#[cfg(all(test, feature = "postgres"))]
mod tests {
    use outboxd_core::{Event, RowId};

    use crate::catalog::Column;
    use crate::outbox::{EVENT_FIELDS, RowDecoder, test_fixtures};
    use crate::sql::{Cell, ColumnType, Dialect, Sql};
    use crate::{ColumnRole, databases};

    fn get_dialect() -> &'static Dialect {
        databases::find_driver(&test_fixtures::build_config().database).unwrap().get_dialect()
    }

    fn build_row_decoder(id_type: ColumnType) -> RowDecoder {
        test_fixtures::build_row_decoder(get_dialect(), id_type)
    }

    #[test]
    fn only_long_run_of_consecutive_ids_becomes_range() {
        let ids: Vec<RowId> = [i64::MAX, 101, 100].into_iter().chain(1..=64).map(RowId::Int).collect();
        let conditions = build_row_decoder(ColumnType::Integer(8)).build_chunked_id_conditions(&ids);
        assert_eq!(
            conditions.iter().map(Sql::to_string).collect::<Vec<_>>(),
            ["(id BETWEEN 1 AND 64 OR id IN (100,101,9223372036854775807))"]
        );
    }

    #[test]
    fn ids_are_sorted_before_they_are_chunked() {
        let ids: Vec<RowId> = (1..=4097).rev().map(RowId::Int).collect();
        let conditions = build_row_decoder(ColumnType::Integer(8)).build_chunked_id_conditions(&ids);
        assert_eq!(
            conditions.iter().map(Sql::to_string).collect::<Vec<_>>(),
            ["(id BETWEEN 1 AND 4096)", "(id IN (4097))"]
        );
    }

    #[test]
    fn primary_key_that_is_not_text_is_bound_as_its_original_bytes() {
        for (column_type, expected_id, expected_sql) in [
            (ColumnType::Binary, "61ff", "x'61ff'"),
            (ColumnType::Text, "invalid-utf8:61ff", "convert_from(x'61ff', getdatabaseencoding())"),
        ] {
            let decoder = build_row_decoder(column_type);
            let id = decoder.decode_row_id(Cell::Bytes(b"a\xff")).unwrap();
            assert_eq!(id, RowId::Text(expected_id.into()));
            assert_eq!(decoder.bind_id(&id).to_string(), expected_sql);
        }
    }

    #[test]
    fn null_primary_key_is_an_error() {
        let result = build_row_decoder(ColumnType::Text).decode_row_id(Cell::Null);
        assert_eq!(result.map_err(|error| error.code()), Err("invalid_primary_key"));
    }

    #[test]
    fn each_cell_is_decoded_into_the_field_of_its_role() {
        let cells = EVENT_FIELDS.map(|role| match role {
            ColumnRole::Id => Cell::Int(7),
            ColumnRole::EventId => Cell::Bytes(&[0x11; 16]),
            ColumnRole::OccurredAt => Cell::Time(42),
            _ => Cell::Bytes(role.as_str().as_bytes()),
        });
        let expected = Event {
            row: RowId::Int(7),
            id: "11111111-1111-1111-1111-111111111111".into(),
            aggregate_type: Some("aggregate_type".into()),
            aggregate_id: Some("aggregate_id".into()),
            event_type: Some("type".into()),
            headers: Some("headers".into()),
            destination: Some("destination".into()),
            occurred_at: Some(42),
            payload: Some(b"payload".to_vec()),
            ..Event::default()
        };
        assert_eq!(build_row_decoder(ColumnType::Integer(8)).decode_event(&cells), Ok(expected));
    }

    #[test]
    fn missing_event_id_is_primary_key_and_invalid_text_is_decode_error() {
        let cells = EVENT_FIELDS.map(|role| match role {
            ColumnRole::Id => Cell::Int(7),
            ColumnRole::AggregateId => Cell::Bytes(b"\xff"),
            _ => Cell::Null,
        });
        let event = build_row_decoder(ColumnType::Integer(8)).decode_event(&cells).unwrap();
        assert_eq!(event.id, "7");
        assert_eq!(event.decode_error.as_deref(), Some("its aggregate_id is not UTF-8 text"));
    }

    #[test]
    fn time_is_encoded_for_the_type_of_its_column() {
        let codec = test_fixtures::build_timestamp_codec(get_dialect());
        for (column_type, expected) in [
            (ColumnType::Integer(4), "1796115600"),
            (ColumnType::Integer(8), "1796115600123"),
            (ColumnType::ZonedTimestamp, "'2026-12-01 09:00:00.123456+00'"),
            (ColumnType::LocalTimestamp, "'2026-12-01 09:00:00.123456'"),
        ] {
            let column = Column::new_synthetic("sent_at", column_type);
            assert_eq!(codec.encode_micros(&column, 1_796_115_600_123_456).to_string(), expected);
        }
    }
}
