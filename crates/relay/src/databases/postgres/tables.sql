SELECT n.nspname::text, c.relname::text, true, obj_description(c.oid, 'pg_class')
FROM pg_class AS c
JOIN pg_namespace AS n ON n.oid = c.relnamespace
WHERE lower(c.relname) {operator} lower({name})
  AND c.relkind IN ('r', 'p', 'S')
  AND coalesce(lower(n.nspname) = lower({schema}), pg_table_is_visible(c.oid))
