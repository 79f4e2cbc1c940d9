//! Tests of the conditions under which a failing key is held, with the default limits.

use std::time::Duration;

use outboxd_core::{Error, ErrorKind, FailureScope, RejectionScope};

use crate::database::{Id, OperatorRequest};
use crate::fixture::{EngineFixture, commit_event};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);
/// More events than the default `max_in_memory` allows.
const BACKLOG_SIZE: usize = 12_000;

#[test]
fn key_is_held_after_failure_timeout_while_others_are_confirmed() {
    for error in [Error::undelivered("500"), Error::unavailable("timed out"), build_overload_error(SECOND)] {
        let mut fixture = EngineFixture::new(&["failing"]);
        let mut run_with_traffic = |seconds| {
            for _ in 0..seconds {
                commit_event(&mut fixture.database, "healthy");
                fail_key_for(&mut fixture, "failing", &error, SECOND);
            }
            fixture.database.is_held(0)
        };
        assert!(!run_with_traffic(29), "{error}");
        assert!(run_with_traffic(9), "{error}");
        assert_eq!(fixture.database.held.len(), 1, "{error}");
    }
}

#[test]
fn key_at_memory_limit_is_held_without_other_confirmations() {
    let cases = [(Error::undelivered("500"), 2 * SECOND), (build_overload_error(SECOND), 40 * SECOND)];
    for (error, timeout) in cases {
        let mut fixture = EngineFixture::new(&["failing"; BACKLOG_SIZE]);
        commit_event(&mut fixture.database, "healthy");
        assert!(fail_key_for(&mut fixture, "failing", &error, SECOND / 2).is_empty(), "{error}");
        assert!(fixture.database.held.is_empty(), "{error}");
        assert_eq!(fail_key_for(&mut fixture, "failing", &error, timeout), [BACKLOG_SIZE], "{error}");
        assert_eq!(fixture.database.held.len(), BACKLOG_SIZE, "{error}");
    }
}

#[test]
fn outage_holds_no_events_at_memory_limit() {
    let keys: Vec<&str> = ["j", "k"].into_iter().cycle().take(BACKLOG_SIZE).collect();
    for error in [Error::unavailable("connection refused"), build_overload_error(SECOND)] {
        let mut fixture = EngineFixture::new(&keys);
        fixture.complete_delivery(0, None);
        fixture.run_for(120 * SECOND, Some(&error));
        assert!(fixture.database.held.is_empty(), "{error}");
    }
}

#[test]
fn small_backlog_is_not_held_when_every_key_fails() {
    let mut fixture = EngineFixture::new(&["j", "k", "j", "k"]);
    fixture.complete_delivery(0, None);
    fixture.run_for(120 * SECOND, Some(&Error::undelivered("500")));
    assert!(fixture.database.held.is_empty());
}

#[test]
fn long_retry_after_delays_other_keys_only_briefly() {
    for (scope, max_delay) in [(FailureScope::Message, SECOND / 10), (FailureScope::Broker, 6 * SECOND)] {
        let mut fixture = EngineFixture::new(&["failing"]);
        fixture.complete_delivery(
            0,
            Some(Error::new(ErrorKind::Undelivered(scope), "later").with_retry_after(Some(HOUR))),
        );
        commit_event(&mut fixture.database, "healthy");
        assert_eq!(fixture.run_for(max_delay, None), [1], "{scope:?}");
        assert!(fixture.run_for(60 * SECOND, None).is_empty(), "{scope:?}");
        assert!(fixture.database.is_held(0), "{scope:?}");
        fixture.set_first_held_request(OperatorRequest::Retry);
        assert_eq!(fixture.run_for(2 * SECOND, None), [0], "{scope:?}");
    }
}

#[test]
fn global_pause_grows_while_each_new_key_gets_retry_after() {
    let mut fixture = EngineFixture::new(&[]);
    let mut attempt_count = 0;
    for index in 0..20 {
        if fixture.now < 300 * SECOND {
            commit_event(&mut fixture.database, &format!("key{index}"));
            while fixture.run_for(SECOND, Some(&build_overload_error(HOUR))).is_empty() {}
            attempt_count += 1;
        }
    }
    // The pauses are 5, 10, 20, 40, 80 and 160 s.
    assert_eq!(attempt_count, 7);
    assert!(fixture.database.held.is_empty());
}

#[test]
fn discard_waits_for_result_of_in_flight_event() {
    for publish_error in [None, Some(Error::unavailable("connection refused"))] {
        let mut fixture = EngineFixture::new(&["k", "k"]);
        fixture.run_for(SECOND / 10, Some(&Error::rejected("too large", RejectionScope::Event)));
        while fixture.list_in_flight_ids().is_empty() {
            fixture.sleep_until(HOUR);
        }
        fixture.set_first_held_request(OperatorRequest::Discard);
        while fixture.now < 10 * SECOND {
            fixture.sleep_until(HOUR);
        }
        assert!(fixture.database.is_held(0));

        let is_confirmed = publish_error.is_none();
        fixture.complete_delivery(0, publish_error);
        assert_eq!(fixture.run_for(10 * SECOND, None), [1]);
        assert_eq!(fixture.database.rows[0].is_discarded, !is_confirmed);
        assert!(fixture.database.held.is_empty());
    }
}

fn build_overload_error(retry_after: Duration) -> Error {
    Error::new(ErrorKind::Undelivered(FailureScope::Broker), "503").with_retry_after(Some(retry_after))
}

/// For `duration`, fails each message of `key` with `error` and confirms the others. Returns the confirmed ids.
fn fail_key_for(fixture: &mut EngineFixture, key: &str, error: &Error, duration: Duration) -> Vec<Id> {
    let end_time = fixture.now + duration;
    let mut confirmed_ids = Vec::new();
    while fixture.now < end_time {
        for id in fixture.list_in_flight_ids() {
            if fixture.database.rows[id].event.aggregate_id.as_deref() == Some(key) {
                fixture.complete_delivery(id, Some(error.clone()));
            } else {
                fixture.complete_delivery(id, None);
                confirmed_ids.push(id);
            }
        }
        fixture.sleep_until(end_time);
    }
    confirmed_ids
}
