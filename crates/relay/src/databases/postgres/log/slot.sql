-- Slot names are unique across the server, so the default name includes the database's OID, which a rename preserves.
SELECT requested.name,
       s.slot_name IS NOT NULL,
       CASE WHEN s.wal_status <> 'lost' AND to_jsonb(s) ->> 'invalidation_reason' IS NULL AND s.plugin = 'pgoutput'
            THEN (s.confirmed_flush_lsn - '0/0')::bigint END,
       (s.restart_lsn - '0/0')::bigint,
       {log_end},
       {fingerprint},
       array_to_string(ARRAY[{tables}], ' ', '0'),
       session_user::text,
       s.plugin::text,
       (SELECT concat('process ', pid, ' (', application_name, ')') FROM pg_stat_activity
        WHERE pid = s.active_pid AND application_name <> 'outboxd'),
       (SELECT pubowner::bigint FROM pg_publication WHERE pubname = {publication})
FROM (SELECT coalesce({adopted_name}::text, concat({default_name}::text, '_', oid)) FROM pg_database WHERE datname = current_database())
  AS requested (name)
LEFT JOIN pg_replication_slots AS s ON s.slot_name = requested.name AND s.database = current_database()
