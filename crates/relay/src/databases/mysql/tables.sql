-- With a function on table_schema, the server lists the tables of every schema. A plain equality reads one schema.
SELECT table_schema, table_name, engine = 'InnoDB', table_comment
FROM information_schema.tables
WHERE {schema_case_function}(table_schema) = {schema_case_function}(coalesce({schema}, DATABASE()))
  AND lower(table_name) {operator} lower({name})
  AND table_type <> 'VIEW'
