CREATE TABLE {table} (
  consumer text COLLATE "C" NOT NULL,
  event_id text COLLATE "C" NOT NULL,
  claimed_at timestamptz NOT NULL DEFAULT now(),
  PRIMARY KEY (consumer, event_id)
);
CREATE INDEX {age_index} ON {table} (consumer, claimed_at);
COMMENT ON TABLE {table} IS 'outboxd format 1';
