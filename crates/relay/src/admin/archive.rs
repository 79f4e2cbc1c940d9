//! Writes events to gzipped JSON Lines files, which are synced before the rows are deleted.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::Compression;
use flate2::write::GzEncoder;
use jiff::Timestamp;
use outboxd_core::{Error, Event};
use serde::Serialize;

use super::EventView;
use crate::Result;
use crate::pipeline::Pipeline;

const ARCHIVE_FORMAT_VERSION: i64 = 1;
/// Maximum characters of the outbox's name in a file name.
const MAX_NAME_LENGTH: usize = 50;
const WRITE_BUFFER_BYTES: usize = 64 << 10;
const FILE_MODE: u32 = 0o640;

/// A directory of archive files, named by outbox, day and a random suffix.
pub struct Archive {
    directory: PathBuf,
    /// Random, and replaced after a write error. A crash or an error may leave a partial batch at the end of a file, so
    /// that file is never appended to again.
    file_suffix: u32,
}

#[derive(Serialize)]
struct ArchiveRecord<'a> {
    version: i64,
    outbox: &'a str,
    #[serde(flatten)]
    event: EventView<'a>,
}

impl Archive {
    /// Creates an archive in `directory`, without accessing the file system.
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, file_suffix: fastrand::u32(..) }
    }

    /// Checks that `directory`, or its nearest existing ancestor, is writable. Leaves no file or directory behind.
    pub fn check_writable(directory: &Path) -> Result<()> {
        let nearest_existing = directory.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(Path::new("."));
        tempfile::tempfile_in(nearest_existing).map(drop).map_err(|error| build_write_error(directory, error))
    }

    /// Appends `events` to the current file, and returns once they are synced to disk.
    pub async fn append(&mut self, pipeline: Arc<Pipeline>, events: Vec<Event>) -> Result<()> {
        let sanitize_character =
            |character: char| if character.is_alphanumeric() || character == '.' { character } else { '_' };
        let name: String =
            pipeline.name.trim_start_matches('.').chars().map(sanitize_character).take(MAX_NAME_LENGTH).collect();
        let day = Timestamp::now().strftime("%Y-%m-%d");
        let path = self.directory.join(format!("{name}-{day}-{:08x}.jsonl.gz", self.file_suffix));
        let write_result =
            tokio::task::spawn_blocking(move || append_and_sync(&path, &compress_events(&pipeline, &events)?)).await;
        write_result.unwrap_or_else(|error| Err(error.into())).map_err(|error| {
            self.file_suffix = fastrand::u32(..);
            build_write_error(&self.directory, error)
        })
    }
}

fn build_write_error(directory: &Path, error: io::Error) -> Error {
    let message = format!("cannot write the archive in {}: {error}", directory.display());
    Error::needs_operator(
        "archive_write_failed",
        message,
        "Name a writable directory with free space. No row is deleted until it is archived",
    )
}

/// Encodes `events` as one gzip member. A file with several members decompresses as one stream.
fn compress_events(pipeline: &Pipeline, events: &[Event]) -> io::Result<Vec<u8>> {
    let mut writer = BufWriter::with_capacity(WRITE_BUFFER_BYTES, GzEncoder::new(Vec::new(), Compression::fast()));
    for event in events {
        let event = EventView::new(event, pipeline.get_creation_time(event), Some(usize::MAX));
        serde_json::to_writer(
            &mut writer,
            &ArchiveRecord { version: ARCHIVE_FORMAT_VERSION, outbox: &pipeline.name, event },
        )?;
        writer.write_all(b"\n")?;
    }
    writer.into_inner()?.finish()
}

/// Appends `bytes` to `path`. The file is opened on each call, so that it is created again if it has been moved.
fn append_and_sync(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let new_entry_count = path.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    std::fs::create_dir_all(path.parent().unwrap_or(&path))?;
    let mut file = File::options().append(true).create(true).mode(FILE_MODE).open(&path)?;
    // A new directory entry survives a crash only once its parent directory is synced.
    for directory in path.ancestors().skip(1).take(new_entry_count) {
        File::open(directory)?.sync_all()?;
    }
    let original_length = file.metadata()?.len();
    file.write_all(bytes).and_then(|()| file.sync_data()).inspect_err(|_| {
        // Remove the partial batch, if possible.
        let _ = if original_length == 0 { std::fs::remove_file(&path) } else { file.set_len(original_length) };
    })
}
