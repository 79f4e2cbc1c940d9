//! Temporary storage for data that may not fit in memory.

use outboxd_core::Error;
use tempfile::SpooledTempFile;

/// Creates a buffer that is in memory up to 1 MiB, and in an unnamed temporary file beyond that.
pub fn create_temp_file() -> SpooledTempFile {
    const MAX_IN_MEMORY_BYTES: usize = 1 << 20;
    SpooledTempFile::new(MAX_IN_MEMORY_BYTES)
}

/// Converts an I/O `error` of a temporary file to an error that needs an operator.
pub fn convert_io_error(error: std::io::Error) -> Error {
    let message = format!("cannot use a temporary file in {}: {error}", std::env::temp_dir().display());
    Error::needs_operator(
        "temp_file_failed",
        message,
        "Free disk space there, or set TMPDIR to a directory that outboxd can write to",
    )
}
