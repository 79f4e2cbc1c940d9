//! Applies the results of reads, loads, publishes and settlements to the engine's state.

use super::entry::{Entry, Origin};
use super::held_keys::Admission;
use super::{Diagnostic, Engine, Input, Time};
use crate::{Error, ErrorKind, EventBatch, HeldBatch, HeldRef, PublishResult, SettleResponse};

impl Engine {
    /// Applies `input` to the engine's state. Call [`Self::next_action`] afterwards.
    pub fn handle_input(&mut self, input: Input, now: Time) {
        match input {
            Input::Discards(state) => self.restore_discards(state, now),
            Input::Read(batch) => self.on_read(batch, now),
            Input::Loaded(batches) => self.on_loaded(batches, now),
            Input::PublishResults(results) => {
                for result in &results {
                    self.on_publish_result(result, now);
                }
                self.accept_discards(now);
            }
            Input::Settled(response) => self.on_settled(response, now),
            Input::PipelineLimit(limit) => self.pipeline_limit = limit,
            Input::Stop => self.stop(now),
        }
    }

    fn on_read(&mut self, batch: EventBatch, now: Time) {
        self.read_scheduler.finish_read(&batch, &self.limits, now);
        if self.shutdown_deadline.is_some() {
            return;
        }
        let first_seq = self.checkpoint_tracker.add_batch(&batch);
        self.discards.record_batch(&batch, self.checkpoint_tracker.get_end_seq());
        let has_tombstones = self.discards.has_tombstones();
        for (seq, event) in (first_seq..).zip(batch.events) {
            if has_tombstones && self.discards.has_tombstone(&event) {
                self.skip_discarded_event(seq, event.row);
                continue;
            }
            let key_hash = event.compute_key_hash();
            match self.held_keys.admit(Entry::new(event, key_hash, Origin::Outbox(seq), &mut self.router)) {
                Admission::Publish(entry) => self.key_queues.push(entry),
                Admission::Hold(entry) => self.store_as_held([entry], now),
                Admission::Parked => {}
            }
        }
    }

    fn on_loaded(&mut self, batches: Vec<HeldBatch>, now: Time) {
        if self.shutdown_deadline.is_some() {
            return;
        }
        for loaded in self.held_keys.finish_load(batches, &self.discards, now) {
            for held in loaded.events {
                let entry = Entry::new(held.event, held.key_hash, Origin::Held(held.seq), &mut self.router);
                self.key_queues.push(Entry { was_rejected: loaded.is_probe, ..entry });
            }
            for entry in loaded.unparked_entries {
                self.key_queues.push(entry);
            }
        }
    }

    fn on_publish_result(&mut self, publish_result: &PublishResult, now: Time) {
        let delivery_id = publish_result.delivery_id;
        match &publish_result.result {
            Ok(()) => {
                let mut next_id = Some(delivery_id);
                while let Some((entry, confirmed_successor)) =
                    next_id.and_then(|id| self.key_queues.confirm_delivery(id))
                {
                    self.on_confirmed(&entry, now);
                    if self.mode.keeps_confirmed {
                        self.confirmed_messages.extend(entry.message.ok());
                    }
                    next_id = confirmed_successor;
                }
            }
            Err(error) if let ErrorKind::Rejected(scope) = error.kind() => {
                if let Some(key_hash) = self.key_queues.reject_delivery(delivery_id) {
                    self.hold_key(key_hash, error.message().to_owned(), scope, now);
                }
            }
            Err(error) if !error.is_fatal() => {
                self.handle_transient_failure(delivery_id, error, now);
                return;
            }
            Err(error) => {
                self.key_queues.fail_delivery(delivery_id);
                self.fatal_error.get_or_insert_with(|| Error::clone(error));
                self.stop(now);
            }
        }
        self.circuit_breaker.record_response(self.key_queues.get_in_flight_count() > 0, now);
    }

    fn on_confirmed(&mut self, entry: &Entry, now: Time) {
        if self.key_backoff.record_confirmation(entry.key_hash, now) {
            self.resume_key(entry.key_hash);
        }
        let row = &entry.get_event().row;
        match entry.origin {
            Origin::Outbox(seq) => {
                self.checkpoint_tracker.finish_event(seq);
                self.settlement_buffer.add_published(self.mode.lists_published_rows.then(|| row.clone()), now);
            }
            Origin::Held(seq) => {
                self.discards.cancel_request(seq);
                self.settlement_buffer.add_released(HeldRef { seq, row_id: row.clone() }, now);
                if self.held_keys.release(entry, now) {
                    self.diagnostics.push_back(Diagnostic::Released { id: entry.get_event().id.clone() });
                }
            }
        }
    }

    fn on_settled(&mut self, response: SettleResponse, now: Time) {
        let settlement = self.settlement_buffer.commit_settlement();
        self.totals.published_count += settlement.confirmed_count as u64;
        self.totals.held_count += settlement.held.len() as u64;
        self.totals.rejection_count += settlement.rejections.len() as u64;
        let held_rows = settlement.held.iter().map(|held| &held.event.row);
        self.read_scheduler.record_settled_rows(
            settlement.published_row_ids.iter().chain(held_rows).cloned(),
            &response.deferred_row_ids,
        );
        if let Some(position) = &settlement.log_position {
            self.read_scheduler.stored_log_position = Some(position.clone());
        }
        self.held_keys.record_settlement(settlement.held.last().map(|held| held.seq), &response, now);
        for key_hash in response.retry_requested_keys {
            self.reset_failures(key_hash);
        }
        if !self.has_held_events() && !self.settlement_buffer.has_open_entries() {
            self.discards.clear_accepted();
        }
        self.add_discard_requests(response.discard_requests, now);
    }
}
