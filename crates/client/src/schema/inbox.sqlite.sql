CREATE TABLE {table} ( /* outboxd format 1 */
  consumer text NOT NULL,
  event_id text NOT NULL,
  claimed_at datetime NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f')),
  PRIMARY KEY (consumer, event_id)
) WITHOUT ROWID;
CREATE INDEX {age_index} ON {table} (consumer, claimed_at);
