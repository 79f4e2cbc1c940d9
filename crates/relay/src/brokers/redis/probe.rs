//! The probe of Redis: whether the server is a primary, and whether it keeps entries when it is killed.

use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use outboxd_core::Error;
use redis::{Value, from_redis_value_ref};

use super::Settings;
use super::connection::{Connection, LOADING_CODE, READ_ONLY_CODE};
use crate::brokers::probe::ProbeClient;
use crate::brokers::{BrokerInfo, publisher};
use crate::{Finding, Result};

/// Text in the `INFO` reply of services that store entries durably without an append-only file.
const DURABLE_SERVICE_MARKERS: [&str; 3] = ["upstash_version:", "MemoryDB", "kvrocks_version:"];

/// The probe's connection, and what is known about the commands that it may use.
pub struct ProbeConnection {
    inner: Connection,
    /// False after `INFO` has failed once. Redis records each denied command in its ACL log.
    is_info_allowed: AtomicBool,
    /// `CONFIG GET appendonly` returned `no`. It is read only if `INFO` is not allowed.
    is_appendonly_off: AtomicBool,
}

#[async_trait]
impl ProbeClient for Settings {
    type Connection = ProbeConnection;

    fn get_host_count(&self) -> usize {
        self.hosts.len()
    }

    async fn open_probe_connection(&self, host_index: usize) -> Result<ProbeConnection> {
        let inner = publisher::connect(self, host_index).await?;
        Ok(ProbeConnection { inner, is_info_allowed: true.into(), is_appendonly_off: false.into() })
    }

    async fn check_probe_connection(&self, connection: &ProbeConnection) -> Result<BrokerInfo> {
        let is_volatile = match connection.fetch_info().await? {
            Some(info) => {
                let has_line = |expected: &str| info.lines().any(|line| line == expected);
                if has_line("role:slave") && has_line("slave_read_only:1") {
                    return Err(Error::unavailable(
                        "the server is a read-only replica (name the primary in the URL, or list all the servers)",
                    )
                    .with_code(READ_ONLY_CODE));
                }
                // Until it has loaded its append-only file, a server reports that the file is disabled.
                if has_line("loading:1") {
                    return Err(Error::unavailable("the server is loading its data").with_code(LOADING_CODE));
                }
                has_line("aof_enabled:0") && !DURABLE_SERVICE_MARKERS.iter().any(|marker| info.contains(marker))
            }
            None => connection.is_appendonly_off.load(Ordering::Relaxed),
        };
        let mut info = BrokerInfo::default();
        if is_volatile && self.min_replica_count == 0 {
            info.volatility = Some(Finding::new_warning(
                "volatile_broker",
                "Redis has appendonly off, so it loses confirmed events when its process is killed",
                "Set appendonly yes in Redis, or add a replica and set redis.wait = 1",
            ));
        }
        Ok(info)
    }
}

impl ProbeConnection {
    /// Returns the reply to `INFO`, or `None` if the server responds but does not allow that command.
    async fn fetch_info(&self) -> Result<Option<String>> {
        if !self.is_info_allowed.load(Ordering::Relaxed) {
            // Every user may send HELLO, unlike PING. An error reply also shows that the server responds.
            self.inner.send_pipeline(redis::pipe().cmd("HELLO")).await?;
            return Ok(None);
        }
        let replies = self.inner.send_pipeline(redis::pipe().cmd("INFO")).await?;
        match replies.first() {
            Some(Value::BulkString(bytes)) => Ok(Some(String::from_utf8_lossy(bytes).into_owned())),
            Some(Value::ServerError(_)) | None => {
                let is_appendonly_off = self.inner.get_config_value("appendonly").await.as_deref() == Some("no");
                self.is_appendonly_off.store(is_appendonly_off, Ordering::Relaxed);
                self.is_info_allowed.store(false, Ordering::Relaxed);
                Ok(None)
            }
            Some(other) => Ok(from_redis_value_ref(other).ok()),
        }
    }
}
