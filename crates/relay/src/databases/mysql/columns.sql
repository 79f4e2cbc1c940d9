SELECT column_name,
       data_type,
       is_nullable = 'YES',
       column_default,
       extra LIKE '%auto_increment%',
       column_name IN (SELECT column_name FROM information_schema.statistics
                       WHERE table_schema = {schema} AND table_name = {name} AND index_name = 'PRIMARY'),
       lower(extra) LIKE '%on update%',
       CASE WHEN data_type = 'enum' THEN CONVERT(column_type USING utf8mb4) ELSE (
         SELECT CONVERT(max(k.check_clause) USING utf8mb4)
         FROM information_schema.table_constraints AS t
         JOIN information_schema.check_constraints AS k
           ON k.constraint_schema = t.constraint_schema AND k.constraint_name = t.constraint_name
              /*M! AND k.table_name = t.table_name */
         WHERE t.table_schema = {schema} AND t.table_name = {name}
           AND instr(k.check_clause, concat('`', c.column_name, '`'))
       ) END,
       CONVERT(column_type USING utf8mb4),
       coalesce(generation_expression, '') <> ''
FROM information_schema.columns AS c
WHERE table_schema = {schema} AND table_name = {name}
ORDER BY ordinal_position
