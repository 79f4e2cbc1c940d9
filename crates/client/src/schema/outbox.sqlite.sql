CREATE TABLE {table} ( /* outboxd format 1 */
  id integer PRIMARY KEY AUTOINCREMENT,
  event_id text NOT NULL DEFAULT (lower(printf('%s-%s-4%.3s-%x%.3s-%s', hex(randomblob(4)), hex(randomblob(2)),
    hex(randomblob(2)), 8 + (random() & 3), hex(randomblob(2)), hex(randomblob(6))))),
  aggregate_type text NOT NULL,
  aggregate_id text,
  type text NOT NULL,
  occurred_at datetime NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f')),
  headers text,
  payload text,
  payload_bytes blob,
  published boolean NOT NULL DEFAULT FALSE,
  published_at datetime,
  CHECK (payload IS NULL OR payload_bytes IS NULL)
);
CREATE INDEX {index} ON {table} (published, id);
