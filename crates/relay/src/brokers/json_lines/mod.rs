//! The `file:` and `stdout:` destinations, which write one JSON object per line.

mod output;
mod sink;

use std::path::PathBuf;
use std::sync::Arc;

use outboxd_core::{Error, Message, Sink};
use output::Output;
use serde::Serialize;
use serde_json::{Map, Value};

use super::{Broker, BrokerConfig, SinkFactory};
use crate::json_payload::JsonPayload;
use crate::{Result, Tuning};

/// The adapter for `file:` and `stdout:` URLs.
pub(super) struct JsonLines;

impl Broker for JsonLines {
    fn list_schemes(&self) -> &'static [&'static str] {
        &["file", "stdout"]
    }

    fn create_sink_factory(
        &self,
        BrokerConfig { address, .. }: &BrokerConfig,
        _tuning: &Tuning,
    ) -> Result<Arc<dyn SinkFactory>> {
        let path = (address.scheme == "file").then(|| PathBuf::from(&address.path));
        if path.is_some() == address.path.is_empty() {
            let message = "file: needs a path, and stdout: takes none";
            return Err(Error::invalid_config("broker", message, "Write file:events.jsonl or stdout:"));
        }
        Ok(Arc::new(OutputTarget(path)))
    }
}

/// The path of the output file, or `None` for standard output.
struct OutputTarget(Option<PathBuf>);

impl SinkFactory for OutputTarget {
    fn open(self: Arc<Self>) -> Result<Box<dyn Sink>> {
        let output = match &self.0 {
            Some(path) => Output::open(path)?,
            None => Output::Stdout,
        };
        Ok(Box::new(sink::JsonLinesSink::new(output)))
    }

    fn is_broker(&self) -> bool {
        false
    }
}

/// Appends `message` to `buffer` as one line of JSON.
pub fn write_line(message: &Message, buffer: &mut Vec<u8>) {
    let headers = message.fold_headers(Map::new(), |mut headers, name, value| {
        headers.insert(name.into(), value.into());
        headers
    });
    let payload = JsonPayload::new(message.payload(), usize::MAX);
    let record = MessageRecord { topic: &message.topic, key: message.key(), headers, payload };
    serde_json::to_writer(&mut *buffer, &record)
        .expect("a record has only string keys, and writing to a Vec cannot fail");
    buffer.push(b'\n');
}

/// The first bytes of every line that [`write_line`] produces.
const LINE_PREFIX: &[u8] = br#"{"topic":"#;

#[derive(Serialize)]
struct MessageRecord<'a> {
    topic: &'a str,
    key: Option<&'a str>,
    headers: Map<String, Value>,
    #[serde(flatten)]
    payload: JsonPayload<'a>,
}
