//! Durable writes of complete lines to a file or to standard output.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use outboxd_core::Error;

use super::LINE_PREFIX;
use crate::{Result, escape_controls};

/// The target that lines are written to.
pub enum Output {
    /// Standard output.
    Stdout,
    /// A file. It is opened for each write, so that a rotated or deleted file is created again.
    File(PathBuf),
}

impl Output {
    /// Creates the file at `path` if necessary, and checks that it is writable.
    pub fn open(path: &Path) -> Result<Self> {
        let output = Self::File(path.to_owned());
        output.write(&[])?;
        Ok(output)
    }

    /// Writes `lines`, and returns once they are synced to disk or flushed to the stream.
    pub fn write(&self, lines: &[u8]) -> Result<()> {
        let (name, result) = match self {
            Self::Stdout => ("standard output".into(), write_stdout(lines)),
            Self::File(path) => (path.display().to_string(), append_lines(path, lines)),
        };
        result.map_err(|error| {
            let message = format!("cannot write to {name}: {error}");
            match (self, error.kind()) {
                (Self::File(_), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => Error::unavailable(message),
                (Self::File(_), _) => Error::needs_operator(
                    "file_not_writable",
                    message,
                    "Name a writable file in a directory that exists",
                ),
                (Self::Stdout, _) => Error::needs_operator(
                    "stdout_not_writable",
                    message,
                    "Keep the reader of standard output open; unwritten events stay pending",
                ),
            }
        })
    }
}

/// On a terminal, control characters become JSON escapes. A program that reads the stream gets the lines unchanged.
fn write_stdout(lines: &[u8]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    if stdout.is_terminal() {
        let text = String::from_utf8_lossy(lines);
        stdout.write_all(escape_controls(&text).as_bytes())?;
    } else {
        stdout.write_all(lines)?;
    }
    stdout.flush()
}

fn append_lines(path: &Path, lines: &[u8]) -> io::Result<()> {
    let mut file = File::options().append(true).create(true).open(path)?;
    // Without the lock, a line that another outbox is still writing would look truncated.
    file.lock()?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return file.write_all(lines);
    }
    if metadata.len() == 0 {
        // A new file survives a crash only once its directory is synced too.
        File::open(std::path::absolute(path)?.parent().unwrap_or(path))?.sync_all()?;
    }
    let mut reader = File::open(path)?;
    let line_start = find_last_line_start(&mut reader, metadata.len())?;
    if line_start < metadata.len() {
        let mut line_prefix = Vec::new();
        reader.seek(SeekFrom::Start(line_start))?;
        reader.take(LINE_PREFIX.len() as u64).read_to_end(&mut line_prefix)?;
        // A truncated line from outboxd was never confirmed, so it is removed. Any other content is preserved.
        if LINE_PREFIX.starts_with(&line_prefix) { file.set_len(line_start)? } else { file.write_all(b"\n")? }
    }
    file.write_all(lines)?;
    file.sync_data()
}

/// Returns the offset after the last newline before `end`, or 0 if there is none.
fn find_last_line_start(file: &mut File, mut end: u64) -> io::Result<u64> {
    const BLOCK_BYTES: usize = 4096;
    let mut buffer = [0; BLOCK_BYTES];
    while end > 0 {
        let start = end.saturating_sub(buffer.len() as u64);
        let block = &mut buffer[..(end - start) as usize];
        file.seek(SeekFrom::Start(start))?;
        file.read_exact(block)?;
        if let Some(newline_index) = block.iter().rposition(|byte| *byte == b'\n') {
            return Ok(start + newline_index as u64 + 1);
        }
        end = start;
    }
    Ok(0)
}
