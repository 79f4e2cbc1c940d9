SELECT 'asynchronous_commit',
       'innodb_flush_log_at_trx_commit is not 1, so a crash can undo a commit whose event has been published',
       'SET GLOBAL innodb_flush_log_at_trx_commit = 1; and put that in the server''s configuration',
       'innodb_flush_log_at_trx_commit', '1'
FROM DUAL WHERE @@innodb_flush_log_at_trx_commit NOT IN (1, 3)
UNION ALL
SELECT 'binlog_sync_off',
       'sync_binlog is not 1, so after a crash the binlog can lack events that were committed',
       'SET GLOBAL sync_binlog = 1; and put that in the server''s configuration',
       'sync_binlog', '1'
FROM DUAL WHERE {is_cdc} AND @@sync_binlog <> 1
UNION ALL
SELECT 'short_binlog_retention',
       'the binlog is kept for less than a day, so a relay that is down for longer loses its position',
       'SET GLOBAL binlog_expire_logs_seconds = 604800; and put that in the server''s configuration',
       'binlog_expire_logs_seconds', '604800'
FROM DUAL WHERE {is_cdc} AND @@binlog_expire_logs_seconds BETWEEN {shortest_retention_seconds} AND 86399
