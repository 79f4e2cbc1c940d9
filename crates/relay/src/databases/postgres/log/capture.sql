-- Selects a code, a message and a hint for each reason that the table cannot be captured.
-- Once a table is in a publication that publishes updates, the server rejects updates and deletes on any partition that
-- has no replica identity. The identity must also be the primary key or FULL, and the same in every partition.
WITH root AS (SELECT * FROM pg_class WHERE oid = {table}),
parts AS (
  SELECT c.oid::regclass::text AS name, c.oid, c.relreplident, c.relpersistence,
         root.relreplident AS root_identity, i.indimmediate, i.indisreplident
  FROM root
  JOIN pg_class AS c ON c.oid = root.oid OR c.oid IN (SELECT relid FROM pg_partition_tree(root.oid) WHERE isleaf)
  LEFT JOIN pg_index AS i ON i.indrelid = c.oid AND i.indisprimary
)
SELECT 'missing_primary_key',
       format('%s has no primary key, so capturing it would make its updates and deletes fail', name),
       'Add one, or leave the table out of changes.tables'
FROM parts WHERE indimmediate IS NULL
UNION ALL
SELECT 'deferrable_primary_key',
       format('the primary key of %s is deferrable, so the log cannot identify its rows', name),
       'Make it NOT DEFERRABLE, or leave the table out of changes.tables'
FROM parts WHERE NOT indimmediate
UNION ALL
SELECT 'unsupported_replica_identity',
       format('the replica identity of %s is neither its primary key nor FULL, or is not that of its parent', name),
       format('ALTER TABLE %s REPLICA IDENTITY %s;', name, CASE root_identity WHEN 'f' THEN 'FULL' ELSE 'DEFAULT' END)
FROM parts WHERE NOT CASE root_identity WHEN 'f' THEN relreplident = 'f' ELSE relreplident = 'd' OR indisreplident END
UNION ALL
SELECT 'table_inheritance',
       format('other tables inherit from %s, and their rows would be in the snapshot and not in the log', oid::regclass),
       'Use partitions, or leave the table out of changes.tables'
FROM root WHERE relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = root.oid)
UNION ALL
SELECT 'generated_column_in_replica_identity',
       format('%s has a generated column and REPLICA IDENTITY FULL, so capturing it would make its updates fail', name),
       format('ALTER TABLE %s REPLICA IDENTITY DEFAULT;', name)
FROM parts WHERE relreplident = 'f' AND current_setting('server_version_num')::integer >= 180000
  AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = parts.oid AND attgenerated <> '' AND NOT attisdropped)
UNION ALL
SELECT 'unlogged_table',
       format('%s is unlogged', name), format('ALTER TABLE %s SET LOGGED;', name) FROM parts WHERE relpersistence <> 'p'
UNION ALL
SELECT 'partition_listed_with_parent',
       format('%s is a partition of %s, under whose name the log gives its rows', root.oid::regclass, relid),
       'Leave one of them out of changes.tables'
FROM root, pg_partition_ancestors(root.oid) WHERE relid <> root.oid AND relid IN ({captured_tables})
