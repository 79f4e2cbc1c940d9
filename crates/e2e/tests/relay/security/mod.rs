//! TLS and logins against real servers. The servers' certificate is for `localhost`, so `127.0.0.1` does not match it.

mod brokers;
mod databases;
