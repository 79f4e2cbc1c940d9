-- `ORDER BY id LIMIT n` over a large window would sort the whole window for every batch, or scan the whole table. So
-- this query lists, once, the blocks of ids in which the window has rows. Each block is then read by primary key.
--
-- The result covers every row for any value of `last_id`, the highest id read so far. All rows above it are new, and one
-- index probe finds each block. Rows below it are late commits, which the xid index finds without visiting other rows.
-- The upper bound on xid and the ORDER BY do not change the result. They make the planner use that index.
WITH RECURSIVE new_blocks (first) AS (
  SELECT min(id) FROM {table} WHERE id > {last_id}
  UNION ALL
  SELECT (SELECT min(id) FROM {table} WHERE id >= first + 4096) FROM new_blocks WHERE first IS NOT NULL
), late_rows AS (
  (SELECT id FROM {table} WHERE xid >= {xmax} AND xid < pg_snapshot_xmax(pg_current_snapshot()) AND id <= {last_id}
   ORDER BY xid, id)
  UNION ALL
  (SELECT id FROM {table} WHERE xid = ANY ({in_progress}) AND id <= {last_id} ORDER BY xid, id)
)
SELECT blocks.*, NULL, NULL, header.*
FROM ({header_query}) AS header
LEFT JOIN (
  SELECT min(id), max(id) FROM late_rows WHERE {is_after_import} GROUP BY id >> 12
  UNION ALL
  SELECT first, first + 4095 FROM new_blocks
) AS blocks ON true
