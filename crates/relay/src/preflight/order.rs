//! Checks that polling gives the events of a key in a reliable order.

use foldhash::HashMap;

use super::{CheckContext, Severity, Violation};
use crate::catalog::Column;
use crate::outbox::{Outbox, format_order_column_hint, get_leading_cells};
use crate::sql::{Cell, ColumnType, Session, Sql, sql};
use crate::{ColumnRole, Ordering, Result, databases};

const ORDERING_SETTING: &str = "ordering";
const BEST_EFFORT_SETTING: &str = "ordering = \"best-effort\"";

/// The number of rows, with the highest ids, that the order column is checked against.
const SAMPLE_ROW_COUNT: usize = 2000;

/// How far the creation time may go back between two rows without being evidence against the order column.
const CLOCK_TOLERANCE_MILLISECONDS: i64 = 1000;

/// The reference value may decrease once in this many sampled rows.
const ROWS_PER_TOLERATED_DECREASE: usize = 10;

/// Returns at most one violation. It checks nothing under CDC or best-effort ordering.
pub async fn check(session: &mut Session, context: &CheckContext<'_>) -> Result<Vec<Violation>> {
    let outbox = context.outbox;
    if outbox.is_cdc || context.config.ordering == Ordering::BestEffort {
        return Ok(Vec::new());
    }
    if let Some(violation) = check_sequence_cache(session, outbox).await? {
        return Ok(vec![violation]);
    }
    let violation = if outbox.has_standard_columns && outbox.order.is_by_auto_increment_id() {
        check_trigger(session, context).await?
    } else if let Some(violation) = check_definition(session, outbox) {
        Some(violation)
    } else {
        check_data(session, outbox).await?
    };
    Ok(Vec::from_iter(violation))
}

/// Checks that the table that `init` created has its trigger.
async fn check_trigger(session: &mut Session, context: &CheckContext<'_>) -> Result<Option<Violation>> {
    let Some(trigger) = databases::find_driver(&context.config.database)?.get_ordering_trigger() else {
        return Ok(None);
    };
    let table = &context.outbox.table;
    if !trigger.is_missing(session, table).await? {
        let message = format!(
            "the triggers of {table} were created in one multi-statement query, so a dump of them would not restore"
        );
        let violation = Violation::new(
            Severity::Warning,
            "unrestorable_trigger",
            message,
            "Have an administrator run `outboxd init`, which recreates them",
        );
        return Ok(trigger.is_unrestorable(session, table).await?.then_some(violation));
    }
    let message = format!(
        "{table} has no ordering trigger, so concurrent transactions on one key may be published out of commit order"
    );
    let alternatives = format!(
        "Or read the log with --capture cdc. Or set {BEST_EFFORT_SETTING} if every writer locks the key itself, as the client does"
    );
    let hint = trigger.build_repair_hint(session, table, &alternatives).await?;
    Ok(Some(
        Violation::new(Severity::FirstRun, "missing_ordering_trigger", message, hint.trim_end())
            .with_setting(ORDERING_SETTING),
    ))
}

/// A sequence with a cache gives each connection its own block of values.
async fn check_sequence_cache(session: &mut Session, outbox: &Outbox) -> Result<Option<Violation>> {
    let table = &outbox.table;
    let column =
        outbox.row_decoder.mapping.get(ColumnRole::Order).unwrap_or(outbox.row_decoder.mapping.get_id_column());
    let Some(template) = session.dialect.cached_sequence_query.filter(|_| !column.is_auto_increment) else {
        return Ok(None);
    };
    let query = sql!(
        template,
        schema = Sql::bind_optional_text(table.schema.as_ref()),
        name = Sql::bind_text(&table.name),
        column = Sql::bind_text(&column.name),
    );
    let Some((sequence_name, cache_size)) = session.fetch_optional::<(String, i64)>(&query).await? else {
        return Ok(None);
    };
    let message = format!(
        "{table}.{} is not an order: its sequence has CACHE {cache_size}, so each connection uses its own block of values",
        column.name
    );
    let hint = format!(
        "Read the log with --capture cdc, or set {BEST_EFFORT_SETTING} to publish in the order of {}, \
         or run this while no row is pending: ALTER SEQUENCE {sequence_name} CACHE 1;",
        outbox.order
    );
    Ok(Some(Violation::new(get_severity(outbox), "cached_sequence", message, hint).with_setting(ORDERING_SETTING)))
}

/// Finds an order that is unreliable whatever the rows contain.
fn check_definition(session: &Session, outbox: &Outbox) -> Option<Violation> {
    let Outbox { table, order, row_decoder, .. } = outbox;
    let column = &order.columns[0];
    let is_creation_time = row_decoder.mapping.get(ColumnRole::OccurredAt).is_some_and(|time| time.name == column.name);
    let (code, message) = if order.is_unknown {
        ("unknown_order", format!("nothing in {table} records the order of its rows"))
    } else if column.is_auto_updated {
        (
            "auto_updated_order_column",
            format!("{table}.{} is not an order: each update of a row changes it", column.name),
        )
    } else if is_creation_time || matches!(column.column_type, ColumnType::ZonedTimestamp | ColumnType::LocalTimestamp)
    {
        (
            "timestamp_order_column",
            format!(
                "{table}.{} is not an order: events of one key can have equal times, or times from different clocks",
                column.name
            ),
        )
    } else {
        return None;
    };
    Some(build_violation(session, outbox, code, message))
}

/// Compares the order column with the ids or the creation times of a sample of the rows.
async fn check_data(session: &mut Session, outbox: &Outbox) -> Result<Option<Violation>> {
    let Outbox { table, row_decoder, order, .. } = outbox;
    let column = &order.columns[0];
    let id = row_decoder.mapping.get_id_column();
    let is_other_column = |other: &&Column| other.name != column.name;
    let auto_increment_id = Some(id).filter(|id| id.is_auto_increment).filter(is_other_column);
    let time =
        row_decoder.mapping.get(ColumnRole::OccurredAt).filter(|_| auto_increment_id.is_none()).filter(is_other_column);
    let reference = auto_increment_id.or(time);
    let key = row_decoder.mapping.get(ColumnRole::AggregateId);
    // An auto-increment column is trusted if it has the role `Order`, or if there is no column to compare it with.
    if column.is_auto_increment && (reference.is_none() || row_decoder.mapping.get(ColumnRole::Order).is_some()) {
        return Ok(None);
    }

    let mut sampled_columns: Vec<&Column> = order.columns.iter().chain(reference).chain(key).collect();
    sampled_columns.sort_by_key(|column| &column.name);
    sampled_columns.dedup_by(|first, second| first.name == second.name);
    let timestamp_reader = time.map(|time| row_decoder.build_timestamp_reader(time));
    let reference_sql = auto_increment_id.map(|id| &id.sql).or(timestamp_reader.as_ref().map(|(time, _)| time));
    let query = sql!(
        "SELECT {key}, {value}, {reference} \
         FROM (SELECT {columns} FROM {table} AS o ORDER BY o.{id} DESC LIMIT {limit}) AS sample ORDER BY {order}",
        key = key.map_or("NULL".into(), |key| key.as_text(session.dialect)),
        value = column.as_text(session.dialect),
        reference = reference_sql.map_or("NULL".into(), Clone::clone),
        columns = Sql::join(sampled_columns.iter().map(|column| &column.sql), ", "),
        table = &table.sql,
        id = &id.sql,
        limit = SAMPLE_ROW_COUNT,
        order = order.build_order_by(&"sample".into(), ""),
    );
    let read_row = |cells: &[Cell<'_>]| -> Result<SampledRow> {
        let [key, order_value, reference_value] = get_leading_cells(cells)?;
        Ok(SampledRow {
            key: key.to_bytes(),
            order_value: order_value.to_bytes(),
            reference_value: match &timestamp_reader {
                Some((_, read_time)) => read_time(reference_value).map(|time| time.as_millisecond()),
                None => reference_value.to_int(),
            },
        })
    };
    let sample = session.fetch_with(&query, read_row).await?;

    let tolerance = if timestamp_reader.is_some() { CLOCK_TOLERANCE_MILLISECONDS } else { 0 };
    let (code, evidence) = if sample.iter().any(|row| row.order_value.is_none()) {
        ("null_order_value", "some rows have no value in it".into())
    } else if let Some(reference) = reference
        && is_out_of_order(&sample, tolerance)
    {
        (
            "non_monotonic_order_column",
            format!("the latest rows, sorted by that column, are out of order in {}", reference.name),
        )
    } else if !id.is_auto_increment && !matches!(id.column_type, ColumnType::Integer(_)) && has_ties(&sample) {
        (
            "duplicate_order_value",
            format!("events of one key have equal values in it, which leaves their order to {}", id.name),
        )
    } else {
        return Ok(None);
    };
    let message = format!("{table}.{} is not an order: {evidence}", column.name);
    Ok(Some(build_violation(session, outbox, code, message)))
}

/// Adds the choices that resolve `message`.
fn build_violation(session: &Session, outbox: &Outbox, code: &'static str, message: String) -> Violation {
    let id = outbox.row_decoder.mapping.get_id_column();
    let last_choice = if id.is_auto_increment {
        format!("set columns.order = \"{0}\" if the database assigns every {0}", id.name)
    } else {
        format_order_column_hint(session.dialect, &outbox.table, id)
    };
    let hint = format!(
        "Read the log with --capture cdc, or set {BEST_EFFORT_SETTING} to publish in the order of {}, or {last_choice}",
        outbox.order
    );
    Violation::new(get_severity(outbox), code, message, hint).with_setting(ORDERING_SETTING)
}

/// An outbox that is in use continues, unless it has no order at all, as after a switch from CDC.
fn get_severity(outbox: &Outbox) -> Severity {
    if outbox.order.is_unknown { Severity::Fatal } else { Severity::FirstRun }
}

struct SampledRow {
    key: Option<Vec<u8>>,
    order_value: Option<Vec<u8>>,
    /// The id, or the creation time in milliseconds.
    reference_value: Option<i64>,
}

/// Whether the reference value decreases by more than `tolerance` at over a tenth of the rows. Concurrent writers
/// cause only a few, small decreases.
fn is_out_of_order(rows: &[SampledRow], tolerance: i64) -> bool {
    let values: Vec<i64> = rows.iter().filter_map(|row| row.reference_value).collect();
    let decrease_count = values.windows(2).filter(|pair| pair[1].saturating_add(tolerance) < pair[0]).count();
    decrease_count > 1 && decrease_count * ROWS_PER_TOLERATED_DECREASE > values.len()
}

/// Whether two rows of one key have the same value in the order column.
fn has_ties(rows: &[SampledRow]) -> bool {
    let mut last_values = HashMap::default();
    for row in rows {
        if let Some(key) = &row.key
            && last_values.insert(key, &row.order_value) == Some(&row.order_value)
        {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_rows(reference_values: impl IntoIterator<Item = i64>) -> Vec<SampledRow> {
        let build_row = |value| SampledRow { key: None, order_value: None, reference_value: Some(value) };
        reference_values.into_iter().map(build_row).collect()
    }

    #[test]
    fn rare_or_small_decreases_are_tolerated() {
        assert!(is_out_of_order(&build_rows([30, 20, 10]), 9));
        assert!(!is_out_of_order(&build_rows([30, 20, 10]), 10));
        assert!(!is_out_of_order(&build_rows([30, 20]), 0));
        assert!(is_out_of_order(&build_rows([3, 2, 1].into_iter().chain(4..=19)), 0));
        assert!(!is_out_of_order(&build_rows([3, 2, 1].into_iter().chain(4..=20)), 0));
    }

    #[test]
    fn only_equal_values_of_one_key_are_ties() {
        let build_row = |(key, value): (Option<u8>, u8)| SampledRow {
            key: key.map(|key| vec![key]),
            order_value: Some(vec![value]),
            reference_value: None,
        };
        assert!(has_ties(&[(Some(1), 7), (Some(2), 7), (Some(1), 7)].map(build_row)));
        assert!(!has_ties(&[(Some(1), 7), (Some(2), 7), (Some(1), 8)].map(build_row)));
        assert!(!has_ties(&[(None, 7), (None, 7)].map(build_row)));
    }
}
