-- Binary, because a collation would take ids that differ in case, accents or trailing spaces for one. Times are in UTC.
CREATE TABLE {table} (
  consumer varbinary(255) NOT NULL,
  event_id varbinary(255) NOT NULL,
  claimed_at datetime(6) NOT NULL DEFAULT (UTC_TIMESTAMP(6)),
  PRIMARY KEY (consumer, event_id),
  INDEX {age_index} (consumer, claimed_at)
) ENGINE = InnoDB COMMENT 'outboxd format 1';
