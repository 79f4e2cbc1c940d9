//! Parses the messages of the replication stream, in version 1 of the `pgoutput` protocol.

use crate::databases::bytes::{ByteReader, DecodeError, DecodeResult};

/// A message of the replication stream.
pub enum Message<'a> {
    /// A heartbeat from the server.
    Keepalive {
        /// Every commit that ends at or before this LSN has been sent.
        lsn: u64,
    },
    /// The start of a committed transaction.
    Begin {
        /// The LSN at which the transaction's commit record begins.
        commit_lsn: u64,
        /// The low 32 bits of the transaction id.
        xid: u32,
        /// The commit time, in microseconds since 2000.
        committed_at: i64,
    },
    /// The end of a transaction.
    Commit {
        /// The LSN at which the commit record ends.
        end_lsn: u64,
    },
    /// The columns of a table, which apply to its subsequent rows.
    Relation {
        /// The table's OID.
        table_id: u32,
        /// Whether the replica identity is DEFAULT, so that the identity columns are the primary key.
        has_default_identity: bool,
        /// The logged columns, in tuple order.
        columns: Vec<Attribute>,
    },
    /// An inserted, updated or deleted row.
    Row {
        /// The table's OID.
        table_id: u32,
        /// The kind of change.
        operation: Operation,
        /// The encoded old and new tuples. [`parse_tuple`] reads each one.
        tuples: &'a [u8],
        /// The time at which the server sent the message, in microseconds since 2000.
        sent_at: i64,
    },
    /// A truncation of one or more tables.
    Truncate {
        /// The OIDs of the tables.
        table_ids: Vec<u32>,
    },
    /// A message that the relay does not use.
    Ignored,
}

/// The kind of a logged change.
#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    /// An INSERT.
    Insert,
    /// An UPDATE.
    Update,
    /// A DELETE.
    Delete,
    /// A TRUNCATE.
    Truncate,
}

/// A column in a Relation message.
pub struct Attribute {
    /// The column name, in UTF-8.
    pub name: String,
    /// The name in the connection's encoding.
    pub name_bytes: Vec<u8>,
    /// The OID of the column's type.
    pub type_id: u32,
    /// The type modifier (`atttypmod`), such as a length or precision.
    pub type_modifier: i32,
    /// Whether the column is part of the replica identity.
    pub is_identity: bool,
}

/// The tag of [`Datum::Unconvertible`]. The relay writes it when it converts a tuple; the server never sends it.
pub const UNCONVERTIBLE_TAG: u8 = b'!';

/// One column value of a logged tuple.
#[derive(Clone, Copy)]
pub enum Datum<'a> {
    /// SQL NULL.
    Null,
    /// A value in the type's binary format.
    Binary(&'a [u8]),
    /// A value in the type's text format.
    Text(&'a [u8]),
    /// A value in either format whose text has a character that Unicode lacks. It is in the database's encoding.
    Unconvertible(&'a [u8]),
    /// A TOASTed value that an update did not change, and that the log omits.
    Unchanged,
}

/// Parses `body`, which is the body of a CopyData message.
pub fn parse(body: &[u8]) -> DecodeResult<Message<'_>> {
    let input = &mut ByteReader(body);
    let sent_at = match input.read_u8()? {
        b'k' => return Ok(Message::Keepalive { lsn: input.read_uint_be(8)? }),
        b'w' => {
            let _start_lsn_and_wal_end = input.read_bytes(16)?;
            input.read_uint_be(8)?.cast_signed()
        }
        _ => return Err(DecodeError("a replication message is of an unknown kind")),
    };
    Ok(match input.read_u8()? {
        b'B' => {
            let commit_lsn = input.read_uint_be(8)?;
            let committed_at = input.read_uint_be(8)?.cast_signed();
            let xid = input.read_uint_be(4)? as u32;
            Message::Begin { commit_lsn, xid, committed_at }
        }
        b'C' => {
            let _flags_and_commit_lsn = input.read_bytes(9)?;
            Message::Commit { end_lsn: input.read_uint_be(8)? }
        }
        b'R' => parse_relation_message(input)?,
        b'I' => parse_row_message(Operation::Insert, sent_at, input)?,
        b'U' => parse_row_message(Operation::Update, sent_at, input)?,
        b'D' => parse_row_message(Operation::Delete, sent_at, input)?,
        b'T' => {
            let table_count = input.read_uint_be(4)?;
            let _options = input.read_u8()?;
            Message::Truncate {
                table_ids: (0..table_count).map(|_| Ok(input.read_uint_be(4)? as u32)).collect::<DecodeResult<_>>()?,
            }
        }
        // Origin, Type and logical decoding messages.
        b'O' | b'Y' | b'M' => Message::Ignored,
        _ => return Err(DecodeError("a pgoutput message is of an unknown kind")),
    })
}

/// Reads one tuple from `input`, and replaces the contents of `values` with one value for each column. Returns the
/// tuple's tag: `N` for a new row, `O` for an old row, and `K` for an old row with only its replica identity columns.
pub fn parse_tuple<'a>(input: &mut ByteReader<'a>, values: &mut Vec<Datum<'a>>) -> DecodeResult<u8> {
    let tag = input.read_u8()?;
    let read_length_prefixed =
        |input: &mut ByteReader<'a>| input.read_uint_be(4).and_then(|length| input.read_bytes(length as usize));
    values.clear();
    for _ in 0..input.read_uint_be(2)? {
        values.push(match input.read_u8()? {
            b'n' => Datum::Null,
            b'b' => Datum::Binary(read_length_prefixed(input)?),
            b't' => Datum::Text(read_length_prefixed(input)?),
            b'u' => Datum::Unchanged,
            UNCONVERTIBLE_TAG => Datum::Unconvertible(read_length_prefixed(input)?),
            _ => return Err(DecodeError("a row has a value of an unknown kind")),
        });
    }
    Ok(tag)
}

fn parse_row_message<'a>(operation: Operation, sent_at: i64, input: &mut ByteReader<'a>) -> DecodeResult<Message<'a>> {
    Ok(Message::Row { table_id: input.read_uint_be(4)? as u32, operation, tuples: input.0, sent_at })
}

fn parse_relation_message<'a>(input: &mut ByteReader<'a>) -> DecodeResult<Message<'a>> {
    let table_id = input.read_uint_be(4)? as u32;
    let _schema = input.read_null_terminated()?;
    let _table_name = input.read_null_terminated()?;
    let replica_identity = input.read_u8()?;
    let column_count = input.read_uint_be(2)?;
    let parse_attribute = |_| {
        let is_identity = input.read_u8()? & 1 == 1;
        let name_bytes = input.read_null_terminated()?.to_vec();
        let name = String::from_utf8_lossy(&name_bytes).into_owned();
        Ok(Attribute {
            name,
            name_bytes,
            is_identity,
            type_id: input.read_uint_be(4)? as u32,
            type_modifier: input.read_uint_be(4)? as i32,
        })
    };
    Ok(Message::Relation {
        table_id,
        has_default_identity: replica_identity == b'd',
        columns: (0..column_count).map(parse_attribute).collect::<DecodeResult<_>>()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Wraps `fields` in an XLogData message that was sent at time 9.
    fn build_message(fields: &[&[u8]]) -> Vec<u8> {
        [b"w".as_slice(), &[0; 16], &9_u64.to_be_bytes(), &fields.concat()].concat()
    }

    #[test]
    fn begin_has_commit_lsn_time_and_xid() {
        let body = build_message(&[b"B", &100_u64.to_be_bytes(), &(-5_i64).to_be_bytes(), &u32::MAX.to_be_bytes()]);
        assert!(matches!(parse(&body), Ok(Message::Begin { commit_lsn: 100, committed_at: -5, xid: u32::MAX })));
    }

    #[test]
    fn commit_has_the_end_lsn() {
        let body = build_message(&[b"C\0", &100_u64.to_be_bytes(), &148_u64.to_be_bytes(), &[0; 8]]);
        assert!(matches!(parse(&body), Ok(Message::Commit { end_lsn: 148 })));
    }

    #[test]
    fn relation_is_parsed_and_every_prefix_is_rejected() {
        let body = build_message(&[b"R\0\0\0\x07public\0outbox\0d\0\x01", b"\x01id\0\0\0\0\x14\xff\xff\xff\xff"]);
        let Ok(Message::Relation { table_id: 7, has_default_identity: true, columns }) = parse(&body) else {
            panic!("expected a Relation message for table 7");
        };
        let [column] = columns.as_slice() else { panic!("expected one column") };
        assert_eq!((&*column.name, column.type_id, column.type_modifier, column.is_identity), ("id", 20, -1, true));
        for length in 0..body.len() {
            assert!(parse(&body[..length]).is_err(), "length {length}");
        }
    }

    #[test]
    fn update_has_the_old_key_and_the_new_row() {
        let body = build_message(&[b"U\0\0\0\x07", b"K\0\x02t\0\0\0\x011n", b"N\0\x02b\0\0\0\x01\x02u"]);
        let Ok(Message::Row { table_id: 7, operation: Operation::Update, tuples, sent_at: 9 }) = parse(&body) else {
            panic!("expected an Update message for table 7");
        };
        let mut input = ByteReader(tuples);
        let mut values = Vec::new();
        assert_eq!(parse_tuple(&mut input, &mut values).unwrap(), b'K');
        assert!(matches!(values[..], [Datum::Text(b"1"), Datum::Null]));
        assert_eq!(parse_tuple(&mut input, &mut values).unwrap(), b'N');
        assert!(matches!(values[..], [Datum::Binary([2]), Datum::Unchanged]));
        assert!(input.0.is_empty());
    }

    #[test]
    fn unknown_message_type_is_an_error() {
        assert!(parse(&build_message(&[b"S"])).is_err());
    }
}
