//! Tests of [`RejectionPolicy::Skip`]. The simulation covers [`RejectionPolicy::Hold`].

use super::*;
use crate::{Event, EventBatch, PublishResult, RowId, SettleResponse};

const RUN_SECONDS: u64 = 600;

/// Runs an engine for [`RUN_SECONDS`]. Each second it can read an even row of key 0 and an odd row of key 1. Row 0
/// fails with `error`, and the broker confirms every other row.
///
/// Returns the published rows of key 0, the diagnostics and the totals.
fn run_with_failing_row(error: Error) -> (Vec<RowId>, Vec<Diagnostic>, Totals) {
    let router = Router::new("orders".parse().unwrap(), "outbox".into(), None);
    let mode = EngineMode { rejection_policy: RejectionPolicy::Skip, ..EngineMode::default() };
    let config = EngineConfig { limits: Limits::default(), mode, router, held_keys: Vec::new(), seed: 1 };
    let mut engine = Engine::new(config);
    let error = Arc::new(error);
    let mut published_rows = Vec::new();
    let mut diagnostics = Vec::new();
    let mut pending_events = Vec::new();
    for second in 0..RUN_SECONDS {
        let now = Duration::from_secs(second);
        for key in 0..2 {
            let row = RowId::Int(second.cast_signed() * 2 + key);
            pending_events.push(Event { row, aggregate_id: Some(key.to_string().into()), ..Event::default() });
        }
        while let Some(action) = engine.next_action(now) {
            match action {
                Action::Read(_) => {
                    let batch = EventBatch { events: std::mem::take(&mut pending_events), ..EventBatch::default() };
                    engine.handle_input(Input::Read(batch), now);
                }
                Action::Publish(requests) => {
                    for request in requests {
                        let event = &request.message.event;
                        if event.aggregate_id.as_deref() == Some("0") {
                            published_rows.push(event.row.clone());
                        }
                        let result = if event.row == RowId::Int(0) { Err(error.clone()) } else { Ok(()) };
                        let results = vec![PublishResult { delivery_id: request.delivery_id, result }];
                        engine.handle_input(Input::PublishResults(results), now);
                    }
                }
                Action::Settle(_) => engine.handle_input(Input::Settled(SettleResponse::default()), now),
                Action::Report(diagnostic) => diagnostics.push(diagnostic),
                Action::Load(_) | Action::Finish(_) => panic!("unexpected {action:?}"),
            }
        }
    }
    (published_rows, diagnostics, engine.get_totals())
}

#[test]
fn rejected_key_is_skipped_and_never_retried() {
    let (published_rows, diagnostics, totals) = run_with_failing_row(Error::rejected("invalid", RejectionScope::Event));
    // The second attempt, in a batch of its own, shows that this event caused the rejection.
    assert_eq!(published_rows, [RowId::Int(0), RowId::Int(0)]);
    assert_eq!(diagnostics, [Diagnostic::Skipped { row_id: RowId::Int(0), reason: "invalid".into() }]);
    assert!(totals.held_count > RUN_SECONDS / 2 && totals.published_count > RUN_SECONDS / 2, "{totals:?}");
}

#[test]
fn key_with_transient_failures_is_retried_and_never_skipped() {
    let (published_rows, diagnostics, totals) = run_with_failing_row(Error::unavailable("queue is full"));
    assert!(published_rows.iter().all(|row| *row == RowId::Int(0)), "{published_rows:?}");
    assert!(diagnostics.is_empty(), "{diagnostics:?}");
    assert!(totals.held_count == 0 && totals.retry_count > RUN_SECONDS / 20, "{totals:?}");
}
