//! Detects a database file that has been replaced. A connection would continue to use the old file, and in WAL mode
//! SQLite reports no error.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use outboxd_core::Error;
use rusqlite::Connection;
use rusqlite::config::DbConfig;

use crate::Result;

/// A file's device and inode.
type FileId = (u64, u64);

/// The paths and inodes of the files that a connection has open.
pub struct FileIdentity {
    database_path: PathBuf,
    database_id: Option<FileId>,
    wal_path: PathBuf,
    /// `None` until a WAL file has been found after a statement.
    wal_id: Option<FileId>,
}

impl FileIdentity {
    /// Records the database file of `connection`, which must have just been opened.
    pub fn new(connection: &Connection) -> Self {
        let path = connection.path().unwrap_or_default();
        let database_path = PathBuf::from(path);
        let database_id = read_file_id(&database_path);
        Self { database_path, database_id, wal_path: format!("{path}-wal").into(), wal_id: None }
    }

    /// Records the WAL file's inode. Call this after a statement, because SQLite opens the WAL file lazily.
    pub fn record_wal(&mut self) {
        if self.wal_id.is_none() {
            self.wal_id = read_file_id(&self.wal_path);
        }
    }

    /// Fails if the database's path, or its WAL's, now names another file than the one that `connection` has open.
    pub fn require_unchanged(&self, connection: &Connection) -> Result<()> {
        let is_same_database = read_file_id(&self.database_path) == self.database_id;
        let is_same_wal = self.wal_id.is_some() && read_file_id(&self.wal_path) == self.wal_id;
        if is_same_database && (is_same_wal || self.wal_id.is_none()) {
            return Ok(());
        }
        // On closing, SQLite would copy the old WAL into a database that was overwritten, and delete the new WAL.
        let _ = connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true);
        let message = format!("{} has been replaced or deleted", self.database_path.display());
        if is_same_wal && !self.truncate_old_wal(connection) {
            let hint = "Stop the application, and replace the file again after deleting its -wal and -shm files";
            return Err(Error::needs_operator(
                "database_file_replaced",
                format!("{message}, and the old file's WAL is still in use"),
                hint,
            ));
        }
        Err(Error::unavailable(message))
    }

    /// Checkpoints the old WAL into the old database, because SQLite would otherwise apply it to the new database.
    /// Skips the checkpoint if the WAL has been written to since the replacement. Returns whether the WAL is now empty.
    fn truncate_old_wal(&self, connection: &Connection) -> bool {
        let Ok(wal) = self.wal_path.metadata() else { return true };
        let is_older_than_wal =
            |database: Metadata| (database.ctime(), database.ctime_nsec()) < (wal.mtime(), wal.mtime_nsec());
        if wal.len() > 0 && !self.database_path.metadata().is_ok_and(is_older_than_wal) {
            let _ = connection.execute_batch("ROLLBACK");
            let _ = connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()));
        }
        !self.wal_path.metadata().is_ok_and(|wal| wal.len() > 0)
    }
}

fn read_file_id(path: &Path) -> Option<FileId> {
    let metadata = path.metadata().ok()?;
    Some((metadata.dev(), metadata.ino()))
}
