//! Engine behaviour that the random simulation does not cover, because no guarantee depends on it or it occurs rarely.

use std::time::Duration;

use outboxd_core::engine::{Diagnostic, EngineMode, EventVolume, Input, Limits, StopReason, Totals};
use outboxd_core::{Error, RejectionScope};

use crate::database::OperatorRequest;
use crate::fixture::{EngineFixture, commit_event};
use crate::scenario::Progress;

const MINUTE: Duration = Duration::from_secs(60);

#[test]
fn key_is_pipelined_only_after_confirmation() {
    let mut fixture = EngineFixture::new(&["k"; 4]).with_pipelining();
    assert_eq!(fixture.list_in_flight_ids(), [0]);
    fixture.complete_delivery(0, None);
    assert_eq!(fixture.list_in_flight_ids(), [1, 2, 3]);
}

#[test]
fn any_failure_disables_pipelining_until_next_confirmation() {
    let mut fixture = EngineFixture::new(&["j", "k", "k", "k", "k"]).with_pipelining();
    fixture.complete_delivery(
        0,
        Some(Error::rejected("another message in the batch was too large", RejectionScope::Event)),
    );
    fixture.complete_delivery(1, None);
    assert_eq!(fixture.list_in_flight_ids(), [0, 2]);
    fixture.complete_delivery(2, None);
    assert_eq!(fixture.list_in_flight_ids(), [0, 3, 4]);
}

#[test]
fn each_key_has_one_event_in_flight_without_pipeline_limit() {
    let mut fixture = EngineFixture::new(&["j", "k", "k", "k"]);
    fixture.complete_delivery(1, None);
    assert_eq!(fixture.list_in_flight_ids(), [0, 2]);
}

#[test]
fn missing_destination_is_probed_by_one_key_then_all_are_released() {
    let mut fixture = EngineFixture::new(&["a", "b", "c", "d"]);
    let missing_topic_error = Error::rejected("no such topic", RejectionScope::Destination);
    fixture.run_for(Duration::from_millis(1), Some(&missing_topic_error));
    assert_eq!(fixture.database.held.len(), 4);

    let probe_ids = fixture.run_for(MINUTE, Some(&missing_topic_error));
    assert!(probe_ids.len() > 3 && probe_ids.iter().all(|id| *id == probe_ids[0]), "{probe_ids:?}");
    assert_eq!(fixture.run_for(MINUTE, None).len(), 4);
    assert!(fixture.database.held.is_empty());
}

#[test]
fn keys_rejected_by_routing_are_retried_in_rotation() {
    let mut fixture = EngineFixture::new(&["a", "b", "c", "d", "e", "f"]);
    let routing_error = Error::rejected("no binding", RejectionScope::Routing);
    fixture.run_for(MINUTE, Some(&routing_error));
    let probe_ids = fixture.run_for(5 * MINUTE, Some(&routing_error));
    assert!(probe_ids.len() <= 42 && (0..6).all(|id| probe_ids.contains(&id)), "{probe_ids:?}");
    assert_eq!(fixture.run_for(MINUTE, None).len(), 6);
}

#[test]
fn failing_key_backs_off_individually_until_failure_timeout() {
    let mut fixture = EngineFixture::new(&["failing"]);
    let queue_full_error = Error::unavailable("queue is full");
    let mut attempt_count = 0;
    fixture.run_for(MINUTE, Some(&queue_full_error));
    for round in 1..=290 {
        commit_event(&mut fixture.database, "other");
        let end_time = fixture.now + Duration::from_millis(100);
        while fixture.now < end_time {
            for id in fixture.list_in_flight_ids() {
                attempt_count += usize::from(id == 0);
                fixture.complete_delivery(id, (id == 0).then(|| queue_full_error.clone()));
            }
            fixture.sleep_until(end_time);
        }
        assert!(fixture.engine.get_totals().published_count + 2 >= round, "other keys are blocked in round {round}");
    }
    assert!((6..20).contains(&attempt_count) && fixture.database.held.is_empty(), "{attempt_count} attempts");
    assert_eq!(fixture.engine.find_stalled_message(fixture.now).unwrap().1, Some("queue is full"));
    assert!(fixture.run_for(Duration::from_secs(5), None).contains(&0));
}

#[test]
fn shutdown_does_not_wait_for_retry() {
    for attempt_count in [1, 9] {
        let mut fixture = EngineFixture::new(&["k"]);
        for _ in 0..attempt_count {
            while fixture.list_in_flight_ids().is_empty() {
                fixture.sleep_until(MINUTE);
            }
            fixture.complete_delivery(0, Some(Error::unavailable("down")));
        }
        fixture.send_input(Input::Stop);
        assert_eq!(fixture.stop_reason, Some(StopReason::Abandoned { unanswered: 0 }));
    }
}

#[test]
fn outage_is_retried_with_backoff() {
    let attempt_count = EngineFixture::new(&["k"]).run_for(MINUTE, Some(&Error::unavailable("down"))).len();
    assert!((12..40).contains(&attempt_count), "{attempt_count} attempts");
}

#[test]
fn operator_retry_skips_backoff() {
    let mut fixture = EngineFixture::new(&["k"]);
    fixture.run_for(MINUTE, Some(&build_too_large_error()));
    while fixture.run_for(Duration::from_secs(1), Some(&build_too_large_error())).is_empty() {}
    fixture.set_first_held_request(OperatorRequest::Retry);
    assert_eq!(fixture.run_for(Duration::from_secs(2), None), [0]);
}

#[test]
fn attempt_count_restarts_for_event_after_discarded_one() {
    let mut fixture = EngineFixture::with_limits(&["k", "k"], Limits { max_attempts: 3, ..Limits::default() });
    fixture.run_for(MINUTE, Some(&build_too_large_error()));
    fixture.set_first_held_request(OperatorRequest::Discard);
    fixture.run_for(MINUTE, Some(&build_too_large_error()));
    let reason = build_too_large_error().message().to_owned();
    let build_expected_diagnostics = |id: &str| {
        [
            Diagnostic::Held { id: id.into(), reason: reason.clone() },
            Diagnostic::Stuck { id: id.into(), reason: reason.clone(), attempts: 3 },
        ]
    };
    assert_eq!(fixture.diagnostics, ["0", "1"].into_iter().flat_map(build_expected_diagnostics).collect::<Vec<_>>());
}

#[test]
fn reading_pauses_at_held_limits() {
    let key_limit = Limits { max_held_keys: 1, ..Limits::default() };
    let byte_limit = Limits { max_held_bytes: 1, ..Limits::default() };
    for limits in [key_limit, byte_limit] {
        let mut fixture = EngineFixture::with_limits(&["k"], limits);
        fixture.run_for(Duration::from_secs(1), Some(&build_too_large_error()));
        commit_event(&mut fixture.database, "j");
        assert!(!fixture.run_for(MINUTE, Some(&build_too_large_error())).contains(&1));
        assert!(fixture.engine.is_held_limit_reached());
        assert_eq!(fixture.run_for(MINUTE, None), [0, 1]);
    }
}

#[test]
fn drain_completes_with_held_keys() {
    let mut fixture = EngineFixture::with_mode(&["j", "k", "k"], EngineMode { drain: true, ..EngineMode::default() });
    fixture.run_for(Duration::from_secs(1), Some(&build_too_large_error()));
    assert_eq!((fixture.stop_reason, fixture.database.held.len()), (Some(StopReason::Drained { held_keys: 2 }), 3));
}

#[test]
fn shutdown_times_out_when_broker_does_not_respond() {
    let mut fixture = EngineFixture::new(&["k"]);
    fixture.send_input(Input::Stop);
    while fixture.stop_reason.is_none() {
        fixture.sleep_until(MINUTE);
    }
    assert_eq!(
        (fixture.stop_reason, fixture.now),
        (Some(StopReason::Abandoned { unanswered: 1 }), Limits::default().shutdown_timeout)
    );
}

#[test]
fn shutdown_advances_checkpoint_past_parked_events() {
    let mut fixture = EngineFixture::with_limits(&[], Limits { max_settle_lag: MINUTE, ..Limits::default() });
    fixture.database.progress = Progress::Cursor { has_partial_positions: true };
    commit_event(&mut fixture.database, "k");
    fixture.run_for(Duration::from_millis(100), Some(&build_too_large_error()));

    // The key stays held while the settlement that stores its second event is in flight.
    fixture.is_store_slow = true;
    commit_event(&mut fixture.database, "k");
    fixture.run_for(Duration::from_secs(1), None);
    commit_event(&mut fixture.database, "k");
    commit_event(&mut fixture.database, "j");
    assert_eq!(fixture.run_for(Duration::from_secs(1), None), [3]);

    fixture.is_store_slow = false;
    fixture.send_input(Input::Stop);
    assert_eq!(fixture.stop_reason, Some(StopReason::Stopped));
    assert!(fixture.database.is_held(2) && !fixture.database.is_pending(3));
}

#[test]
fn slow_lease_renewals_do_not_starve_reads() {
    let mut fixture = EngineFixture::with_mode(&[], EngineMode { read_while_settling: false, ..EngineMode::default() });
    fixture.is_store_slow = true;
    fixture.run_for(Duration::from_secs(3), None);
    commit_event(&mut fixture.database, "k");
    fixture.finish_settlement();
    fixture.execute_actions();
    assert_eq!(fixture.list_in_flight_ids(), [0]);
}

#[test]
fn many_failing_keys_back_off_individually_while_others_are_confirmed() {
    const FAILING_KEY_COUNT: usize = 40;
    let key_names: Vec<String> = (0..=FAILING_KEY_COUNT).map(|number| number.to_string()).collect();
    let keys: Vec<&str> = key_names.iter().map(String::as_str).collect();
    let mut fixture = EngineFixture::new(&keys);
    let queue_full_error = Error::unavailable("full");
    for id in 0..FAILING_KEY_COUNT {
        fixture.complete_delivery(id, Some(queue_full_error.clone()));
    }
    fixture.complete_delivery(FAILING_KEY_COUNT, None);
    for id in 0..FAILING_KEY_COUNT {
        fixture.complete_delivery(id, Some(queue_full_error.clone()));
    }
    assert_eq!(fixture.engine.get_broker_wait().and_then(|(_, last_error)| last_error), None);
}

#[test]
fn fatal_error_stops_engine_after_in_flight_messages_complete() {
    let mut fixture = EngineFixture::new(&["j", "k"]);
    let error = Error::needs_operator("exchange_not_found", "no such exchange", "Declare it");
    fixture.complete_delivery(0, Some(error.clone()));
    assert_eq!((fixture.list_in_flight_ids(), &fixture.stop_reason), (vec![1], &None));
    fixture.complete_delivery(1, None);
    assert_eq!(fixture.stop_reason, Some(StopReason::Failed(error)));
    assert!(fixture.database.is_pending(0) && !fixture.database.is_pending(1));
}

#[test]
fn shutdown_waits_for_retry_that_blocks_checkpoint() {
    let mut fixture = EngineFixture::new(&[]);
    fixture.database.progress = Progress::Cursor { has_partial_positions: true };
    for key in ["j", "k"] {
        commit_event(&mut fixture.database, key);
    }
    fixture.sleep_until(MINUTE);
    fixture.complete_delivery(1, None);
    fixture.complete_delivery(0, Some(Error::unavailable("down")));
    fixture.send_input(Input::Stop);
    assert_eq!(fixture.run_for(MINUTE, None), [0]);
    assert!(fixture.stop_reason == Some(StopReason::Stopped) && !fixture.database.is_pending(1));
}

#[test]
fn parked_events_count_toward_memory_limit() {
    let max_batch = EventVolume { event_count: 1, byte_count: 1 << 20 };
    let max_in_memory = EventVolume { event_count: 3, byte_count: 1 << 20 };
    let mut fixture = EngineFixture::with_limits(
        &["k"],
        Limits { max_settle_lag: MINUTE, max_batch, max_in_memory, ..Limits::default() },
    );
    fixture.run_for(Duration::from_millis(100), Some(&build_too_large_error()));
    fixture.is_store_slow = true;
    commit_event(&mut fixture.database, "k");
    fixture.run_for(Duration::from_secs(1), None);
    for key in ["k", "k", "j"] {
        commit_event(&mut fixture.database, key);
    }
    assert!(fixture.run_for(Duration::from_secs(1), None).is_empty());
    fixture.is_store_slow = false;
    fixture.execute_actions();
    assert_eq!(fixture.run_for(Duration::from_secs(1), None).len(), 4);
}

#[test]
fn settlement_is_delayed_until_enough_events_are_confirmed() {
    let mut fixture =
        EngineFixture::with_limits(&["a", "b", "c", "d"], Limits { max_unsettled_events: 12, ..Limits::default() });
    let published_counts = [0, 1, 2, 3].map(|id| {
        fixture.complete_delivery(id, None);
        fixture.engine.get_totals().published_count
    });
    assert_eq!(published_counts, [0, 0, 3, 3]);
}

#[test]
fn engine_reports_broker_wait_stalled_message_and_totals() {
    let mut fixture =
        EngineFixture::with_mode(&["i", "j", "k"], EngineMode { keeps_confirmed: true, ..EngineMode::default() });
    fixture.sleep_until(MINUTE);
    fixture.complete_delivery(0, None);
    assert_eq!(fixture.engine.get_broker_wait(), Some((fixture.now, None)));
    assert!(fixture.engine.find_stalled_message(fixture.now).is_none());
    assert_eq!(fixture.engine.find_stalled_message(MINUTE).unwrap().0.event.id, "1");
    fixture.complete_delivery(1, None);
    fixture.complete_delivery(2, Some(Error::unavailable("down")));
    assert_eq!(fixture.engine.get_broker_wait(), Some((fixture.now, Some("down"))));
    fixture.run_for(Duration::from_millis(100), Some(&build_too_large_error()));
    assert!(fixture.engine.get_broker_wait().is_none() && !fixture.engine.is_held_limit_reached());
    assert_eq!(fixture.engine.take_confirmed_messages().len(), 2);
    let previous_totals = Totals { published_count: 10, held_count: 20, retry_count: 30, rejection_count: 40 };
    assert_eq!(
        previous_totals + fixture.engine.get_totals(),
        Totals { published_count: 12, held_count: 21, retry_count: 31, rejection_count: 41 }
    );
}

fn build_too_large_error() -> Error {
    Error::rejected("too large", RejectionScope::Event)
}
