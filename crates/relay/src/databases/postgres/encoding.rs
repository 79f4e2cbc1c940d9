//! Databases whose encoding is not UTF8.
//!
//! The server fails a whole query, or the replication stream, for one value that it cannot convert to the client's
//! encoding. So text is requested unconverted where that can happen: from SQL_ASCII, which stores any bytes, and from
//! encodings with characters that Unicode lacks, such as WIN1252 and EUC_KR. The relay converts the latter with the
//! server's table.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, SimpleQueryMessage};

use crate::Result;
use crate::sql::Session;

/// PostgreSQL's name for UTF-8.
pub const UTF8: &str = "UTF8";
/// The encoding in which the server stores any bytes without validation.
pub const SQL_ASCII: &str = "SQL_ASCII";

/// Returns the conversion table. Each entry is a character's bytes and its UTF-8 form, both in hexadecimal. The table
/// is empty if the server can convert every character.
const READ_CODE_PAGE_SCRIPT: &str =
    concat!(include_str!("code_page.sql"), "; SELECT current_setting('outboxd.code_page')");
const MAX_CHARACTER_BYTES: usize = 4;

/// The code pages by encoding name. A multi-byte encoding has up to 70,000 characters, so its table is read only once.
static CODE_PAGES: Mutex<BTreeMap<String, Option<Arc<CodePage>>>> = Mutex::new(BTreeMap::new());

/// A database's encoding.
pub struct ServerEncoding {
    /// PostgreSQL's name for the encoding.
    pub name: String,
    /// Present for an encoding that has characters with no Unicode equivalent.
    pub code_page: Option<Arc<CodePage>>,
    /// Whether [`Self::load_code_page`] must run before `code_page` is used.
    pub is_code_page_pending: bool,
}

/// The UTF-8 form of each non-ASCII character that has one. No character is a prefix of another.
pub struct CodePage(HashMap<Vec<u8>, Vec<u8>>);

impl ServerEncoding {
    /// Returns the encoding `name`, with its code page if that is cached.
    pub fn new(name: String) -> Self {
        let cache_entry = CODE_PAGES.lock().unwrap().get(&name).cloned();
        let mut encoding = Self { name, is_code_page_pending: cache_entry.is_none(), code_page: cache_entry.flatten() };
        encoding.is_code_page_pending &= !encoding.accepts_any_text();
        encoding
    }

    /// Reads the encoding of the database of `session`. Its connection caches the code page before the query runs.
    pub async fn read(session: &mut Session) -> Result<Self> {
        session.fetch_one(&"SELECT getdatabaseencoding()::text".into()).await.map(Self::new)
    }

    /// Reads the code page through `client`, which must not be in a transaction, unless it has been cached since
    /// [`Self::new`]. If the script fails, as it does without PL/pgSQL, the server converts text for this connection.
    pub async fn load_code_page(&mut self, client: &Client) {
        if !CODE_PAGES.lock().unwrap().contains_key(&self.name) {
            for message in client.simple_query(READ_CODE_PAGE_SCRIPT).await.unwrap_or_default() {
                if let SimpleQueryMessage::Row(row) = message
                    && let Ok(Some(table)) = row.try_get(0)
                {
                    CODE_PAGES.lock().unwrap().insert(self.name.clone(), CodePage::parse(table).map(Arc::new));
                }
            }
        }
        *self = Self { is_code_page_pending: false, ..Self::new(self.name.clone()) };
    }

    /// Whether the database can store every Unicode character.
    pub fn accepts_any_text(&self) -> bool {
        self.name == UTF8 || self.name == SQL_ASCII
    }
}

impl CodePage {
    /// Parses the result of [`READ_CODE_PAGE_SCRIPT`]. Returns `None` if it is empty.
    fn parse(table: &str) -> Option<Self> {
        let parse_entry = |entry: &str| {
            let (character, utf8) = entry.split_once(':')?;
            Some((hex::decode(character).ok()?, hex::decode(utf8).ok()?))
        };
        table.split(',').map(parse_entry).collect::<Option<_>>().map(Self)
    }

    /// Converts `text` to UTF-8. Returns `None` if it has a character that Unicode lacks.
    pub fn convert_to_utf8<'a>(&self, text: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        if text.is_ascii() {
            return Some(Cow::Borrowed(text));
        }
        let mut converted = Vec::with_capacity(text.len() * 2);
        let mut rest = text;
        while let Some(first_byte) = rest.first() {
            let find_character = |length| Some((length, self.0.get(rest.get(..length)?)?.as_slice()));
            let character = match first_byte.is_ascii() {
                true => Some((1, &rest[..1])),
                false => (1..=MAX_CHARACTER_BYTES).find_map(find_character),
            };
            let (length, utf8) = character?;
            converted.extend_from_slice(utf8);
            rest = &rest[length..];
        }
        Some(Cow::Owned(converted))
    }
}

/// Wraps `query` so that its rows are sent in the server's encoding, until the transaction ends. Returns `None` for a
/// statement that cannot be a subquery.
///
/// The server evaluates the condition once, before the first row. By then it has converted the statement, its
/// parameters and its column names, so those may have any character.
pub fn build_unconverted_query(query: &str) -> Option<String> {
    let is_subquery = ["SELECT", "WITH", "("].iter().any(|keyword| query.trim_start().starts_with(keyword));
    is_subquery.then(|| {
        format!(
            "SELECT * FROM ({query}\n) AS unconverted \
             WHERE (SELECT set_config('client_encoding', getdatabaseencoding(), TRUE)) IS NOT NULL"
        )
    })
}

/// Whether the binary form of `value_type` is text in the client's encoding.
pub fn is_text_type(value_type: &Type) -> bool {
    matches!(*value_type, Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::NAME | Type::JSON | Type::JSONB)
}

/// Replaces each non-ASCII character with its JSON escape.
pub fn escape_non_ascii(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for unit in text.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii() => escaped.push(char::from(byte)),
            _ => {
                let _ = write!(escaped, "\\u{unit:04x}");
            }
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_page_converts_characters_of_any_length_or_nothing() {
        let code_page = CodePage::parse("a4a2:e38182,8fb0a1:e4b882").unwrap();
        assert_eq!(code_page.convert_to_utf8(b"a\xa4\xa2\x8f\xb0\xa1z").unwrap(), "aあ丂z".as_bytes());
        for unconvertible in [&b"\xa4\xa2\xf5\xa1"[..], b"\xa4\xa2\x8f\xb0"] {
            assert_eq!(code_page.convert_to_utf8(unconvertible), None);
        }
        assert!(CodePage::parse("").is_none());
    }
}
