CREATE TABLE {table} (
  outbox text NOT NULL,
  seq bigint NOT NULL,
  lane bigint NOT NULL,
  row_id text NOT NULL,
  event_id text NOT NULL,
  aggregate_type text,
  aggregate_id text,
  type text,
  destination text,
  occurred_at bigint,
  headers text,
  payload bytea,
  extras text,
  flaw text,
  size bigint NOT NULL,
  held_at bigint NOT NULL,
  attempts integer NOT NULL DEFAULT 0,
  reason text,
  request varchar(16),
  PRIMARY KEY (outbox, seq)
);
CREATE INDEX outboxd_held_lane ON {table} (outbox, lane, seq);
CREATE INDEX outboxd_held_event ON {table} USING hash (event_id);
CREATE INDEX outboxd_held_row ON {table} (row_id);
CREATE INDEX outboxd_held_request ON {table} (request) WHERE request IS NOT NULL;
COMMENT ON TABLE {table} IS 'outboxd format 1';
