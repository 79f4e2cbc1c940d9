SELECT code, cause, remedy, name, value FROM (VALUES
  (current_setting('fsync') = 'off',
   'fsync_off',
   'fsync is off, so a crash of the machine can corrupt the outbox and its progress',
   'ALTER SYSTEM SET fsync = on; SELECT pg_reload_conf();', 'fsync', 'on'),
  (current_setting('synchronous_commit') = 'off',
   'asynchronous_commit',
   'synchronous_commit is off, so a crash can undo a commit whose event has been published',
   'ALTER SYSTEM SET synchronous_commit = on; SELECT pg_reload_conf();', 'synchronous_commit', 'on'),
  ({is_cdc} AND current_setting('max_slot_wal_keep_size') = '-1',
   'unlimited_slot_retention',
   'max_slot_wal_keep_size has no limit, so the slot fills the disk if no relay runs for long',
   'With a size that the disk can spare: ALTER SYSTEM SET max_slot_wal_keep_size = ''20GB''; SELECT pg_reload_conf();',
   'max_slot_wal_keep_size', 'a size in MB that the disk can spare')
) AS settings (applies, code, cause, remedy, name, value)
WHERE applies
UNION ALL
SELECT 'old_prepared_transaction',
       format('transaction %L has been prepared since %s, and keeps the database from cleaning up', gid, prepared),
       format('If its coordinator is gone: COMMIT PREPARED %L; or ROLLBACK PREPARED %1$L;', gid), NULL, NULL
FROM pg_prepared_xacts
WHERE database = current_database() AND prepared < now() - interval '1 minute'
