DO $$
DECLARE
  encoding name := getdatabaseencoding();
  is_single_byte boolean := pg_encoding_max_length(pg_char_to_encoding(encoding)) = 1;
  row_characters bytea[];
  row_bytes bytea;
  character_bytes bytea;
  entries text[] := '{}';
  has_undefined boolean := FALSE;
BEGIN
  -- Every multi-byte server encoding is a form of EUC: two bytes from 0xA1, optionally after a prefix, or 0x8E and one.
  -- The characters of a row differ only in their last byte.
  FOR row_characters, row_bytes IN
    SELECT characters, joined_characters
    FROM (
      SELECT '' WHERE is_single_byte
      UNION ALL
      SELECT '8e' WHERE encoding LIKE 'EUC_J%'
      UNION ALL
      SELECT prefix || to_hex(high)
      FROM unnest(CASE
          WHEN is_single_byte THEN '{}'
          WHEN encoding LIKE 'EUC_J%' THEN '{"",8f}'
          WHEN encoding = 'EUC_TW' THEN '{"",8ea1,8ea2,8ea3,8ea4,8ea5,8ea6,8ea7}'
          ELSE '{""}'
        END::text[]) AS prefix, generate_series(161, 254) AS high
    ) AS code_rows (row_prefix), LATERAL (
      SELECT array_agg(bytes), string_agg(bytes, ' ')
      FROM generate_series(CASE WHEN is_single_byte THEN 128 ELSE 161 END, 254 + is_single_byte::integer) AS low,
        decode(row_prefix || to_hex(low), 'hex') AS bytes
    ) AS code_row (characters, joined_characters)
  LOOP
    -- Each block is a subtransaction, so only a row that has an undefined character is converted one by one.
    BEGIN
      entries := entries || (
        SELECT string_agg(encode(bytes, 'hex') || ':' || encode(decode(utf8, 'escape'), 'hex'), ',')
        FROM unnest(row_characters, string_to_array(encode(convert(row_bytes, encoding, 'UTF8'), 'escape'), ' '))
          AS pair (bytes, utf8)
      );
    EXCEPTION WHEN untranslatable_character OR character_not_in_repertoire THEN
      has_undefined := TRUE;
      FOREACH character_bytes IN ARRAY row_characters LOOP
        BEGIN
          entries := entries || (encode(character_bytes, 'hex') || ':' || encode(convert(character_bytes, encoding, 'UTF8'), 'hex'));
        EXCEPTION WHEN untranslatable_character OR character_not_in_repertoire THEN
          NULL;
        END;
      END LOOP;
    END;
  END LOOP;
  PERFORM set_config('outboxd.code_page', CASE WHEN has_undefined THEN array_to_string(entries, ',') ELSE '' END, true);
END $$
