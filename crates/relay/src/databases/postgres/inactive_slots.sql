SELECT 'inactive_replication_slot',
       format('nothing reads slot %s%s, which keeps %s of log and grows', slot_name, ' of database ' || database,
              pg_size_pretty(pg_current_wal_lsn() - restart_lsn)),
       format('If its reader is gone for good: SELECT pg_drop_replication_slot(%L);', slot_name), NULL, NULL
FROM pg_replication_slots
WHERE NOT active AND restart_lsn IS NOT NULL AND NOT pg_is_in_recovery() AND slot_name::text IS DISTINCT FROM {slot}::text
