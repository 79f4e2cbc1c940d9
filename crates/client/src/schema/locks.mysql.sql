-- Writers of one key take turns by locking its row. Rows mean nothing else, and may be deleted at any time.
CREATE TABLE IF NOT EXISTS {table} (
  aggregate_type varbinary(1020) NOT NULL,
  aggregate_id varbinary(1020) NOT NULL,
  PRIMARY KEY (aggregate_type, aggregate_id)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC COMMENT 'outboxd format 1';
