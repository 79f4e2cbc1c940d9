-- Reads one id range of a window. The guard is returned in a separate row, so that a different server behind a pooler
-- cannot be mistaken for an empty range.
SELECT {columns}, NULL FROM {table} WHERE id BETWEEN {first} AND {last} AND {in_window}
UNION ALL
SELECT {null_columns}, {guard}::bigint
