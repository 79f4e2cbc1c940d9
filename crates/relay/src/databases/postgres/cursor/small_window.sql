-- The query `id > last` would lose rows: ids are allocated before commit, so a lower id can become visible later.
-- Waiting for the snapshot's xmin instead would let one unrelated transaction delay all events.
--
-- A window is the rows that are visible in this statement's snapshot and not in the settled snapshot: those of
-- transactions that began after it, and those of transactions that were in progress in it. Ordering each branch by the
-- index makes the planner use that index regardless of statistics. A result that reaches the limit is discarded.
--
-- The third branch selects new rows that were copied or attached with an xid that is visible in the settled snapshot.
SELECT window_rows.*, header.*
FROM ({header_query}) AS header
LEFT JOIN (
  (SELECT {columns} FROM {table} WHERE xid >= {xmax} AND xid < pg_snapshot_xmax(pg_current_snapshot()) AND {is_after_import}
   ORDER BY xid, id LIMIT {limit})
  UNION ALL
  (SELECT {columns} FROM {table} WHERE xid = ANY ({in_progress}) AND {is_after_import} ORDER BY xid, id LIMIT {limit})
  UNION ALL
  (SELECT {columns} FROM {table} WHERE id = ANY (ARRAY(
    SELECT id FROM (SELECT id, xid FROM {table} WHERE id > {last_id} ORDER BY id LIMIT {limit}) AS new_rows
    WHERE {is_visible} AND {is_after_import})))
) AS window_rows ON true
