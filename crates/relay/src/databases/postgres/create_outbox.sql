CREATE TABLE {table} (
  id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  event_id uuid NOT NULL DEFAULT gen_random_uuid(),
  aggregate_type text NOT NULL,
  aggregate_id text,
  type text NOT NULL,
  occurred_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  headers text,
  payload text,
  payload_bytes bytea,
  published boolean NOT NULL DEFAULT false,
  published_at timestamptz,
  CHECK (payload IS NULL OR payload_bytes IS NULL)
);
CREATE INDEX {index} ON {table} (id) WHERE NOT published;
COMMENT ON TABLE {table} IS 'outboxd format 1';
