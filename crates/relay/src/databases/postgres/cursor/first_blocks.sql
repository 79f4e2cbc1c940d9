-- Without a settled snapshot, the window is every row above the low watermark. One index probe finds each block of ids.
--
-- Rows restored from another server may have transaction ids that this server has not committed yet. No row written on
-- this server can be visible with such an id, so the last such row is the last imported row. This window
-- includes the rows up to it regardless of their xids, and later windows exclude them.
WITH RECURSIVE blocks (first) AS (
  SELECT min(id) FROM {table} WHERE {is_above_low_watermark}
  UNION ALL
  SELECT (SELECT min(id) FROM {table} WHERE id >= first + 4096) FROM blocks WHERE first IS NOT NULL
), foreign_rows AS MATERIALIZED (
  SELECT id FROM {table} WHERE xid >= pg_snapshot_xmax(pg_current_snapshot()) AND xid <= '18446744073709551615'
  UNION ALL
  SELECT id FROM {table} WHERE xid = ANY (ARRAY(SELECT pg_snapshot_xip(pg_current_snapshot())))
)
SELECT first, first + 4095, last_imported.id, last_imported.event_id::text, header.*
FROM ({header_query}) AS header
LEFT JOIN {table} AS last_imported ON last_imported.id = (SELECT max(id) FROM foreign_rows)
LEFT JOIN blocks ON first IS NOT NULL
