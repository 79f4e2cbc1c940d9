//! A list of row ids of any length, in bounded memory.

use std::io::{BufRead, BufReader, BufWriter, Seek, Write};

use outboxd_core::RowId;
use tempfile::SpooledTempFile;

use super::Outbox;
use crate::sql::Session;
use crate::{Result, temp_file};

/// A queue of row ids that overflows to a temporary file, with one JSON value per line.
pub struct IdSpool(BufReader<SpooledTempFile>);

impl IdSpool {
    /// Spools the ids of all pending rows of `outbox`, in order.
    pub async fn from_pending_rows(session: &mut Session, outbox: &Outbox) -> Result<Self> {
        let mut writer = IdSpoolWriter::new();
        outbox.scan_pending_ids(session, "", isize::MAX as usize, |id| writer.push(&id)).await?;
        writer.finish()
    }

    /// Removes and returns the next ids, at most `limit`.
    pub fn take(&mut self, limit: usize) -> Result<Vec<RowId>> {
        let parse_line = |line: std::io::Result<String>| {
            let id: serde_json::Value = serde_json::from_str(&line?)?;
            Ok(id.as_i64().map_or_else(|| RowId::Text(id.as_str().unwrap_or_default().into()), RowId::Int))
        };
        (&mut self.0)
            .lines()
            .take(limit)
            .map(parse_line)
            .collect::<std::io::Result<_>>()
            .map_err(temp_file::convert_io_error)
    }
}

/// Builds an [`IdSpool`].
pub struct IdSpoolWriter(BufWriter<SpooledTempFile>);

impl IdSpoolWriter {
    /// Creates an empty writer.
    pub fn new() -> Self {
        Self(BufWriter::new(temp_file::create_temp_file()))
    }

    /// Appends `id`.
    pub fn push(&mut self, id: &RowId) -> Result<()> {
        let id = id.as_int().map_or_else(|| id.to_string().into(), serde_json::Value::from);
        writeln!(self.0, "{id}").map_err(temp_file::convert_io_error)
    }

    /// Returns the spool, positioned at the first id.
    pub fn finish(mut self) -> Result<IdSpool> {
        self.0.rewind().map_err(temp_file::convert_io_error)?;
        Ok(IdSpool(BufReader::new(self.0.into_parts().0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_keep_their_order_and_type() {
        let ids = [RowId::Int(i64::MIN), RowId::Text("7".into()), RowId::Text("a\n\"b".into())];
        let mut writer = IdSpoolWriter::new();
        for id in &ids {
            writer.push(id).unwrap();
        }
        let mut spool = writer.finish().unwrap();
        assert_eq!(spool.take(2).unwrap(), ids[..2]);
        assert_eq!(spool.take(2).unwrap(), ids[2..]);
        assert!(spool.take(2).unwrap().is_empty());
    }
}
