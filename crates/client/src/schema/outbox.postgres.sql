-- Defaults are computed in column order. With xid first, whoever has drawn an id already has a transaction id,
-- which the floor relies on. The payload is text because jsonb would rewrite its bytes.
CREATE TABLE {table} (
  xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  event_id uuid NOT NULL DEFAULT gen_random_uuid(),
  aggregate_type text NOT NULL,
  aggregate_id text,
  type text NOT NULL,
  occurred_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  headers text,
  payload text,
  payload_bytes bytea,
  CHECK (payload IS NULL OR payload_bytes IS NULL)
);
CREATE INDEX {index} ON {table} (xid, id);
COMMENT ON TABLE {table} IS 'outboxd format 1';
