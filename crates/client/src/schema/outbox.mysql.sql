-- The payload is text because the JSON type would rewrite its bytes. Times are in UTC.
CREATE TABLE {table} (
  id bigint NOT NULL AUTO_INCREMENT PRIMARY KEY,
  event_id char(36) CHARACTER SET ascii NOT NULL DEFAULT (UUID()),
  aggregate_type varchar(255) NOT NULL,
  aggregate_id varchar(255),
  type varchar(255) NOT NULL,
  occurred_at datetime(6) NOT NULL DEFAULT (UTC_TIMESTAMP(6)),
  headers text,
  payload longtext,
  payload_bytes longblob,
  published boolean NOT NULL DEFAULT FALSE,
  published_at datetime(6),
  CHECK (payload IS NULL OR payload_bytes IS NULL),
  INDEX {index} (published, id)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin COMMENT 'outboxd format 1';
