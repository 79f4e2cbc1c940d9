//! SQL statements that are built from templates, with their bound values.

/// SQL text with bound values. Only literals in the source and quoted identifiers can become its text.
#[derive(Clone, Debug, Default)]
pub struct Sql {
    text: String,
    /// Each value, with the byte offset of its placeholder in `text`.
    values: Vec<(usize, Value)>,
}

/// A value that is bound to a statement.
#[derive(Clone, Debug)]
pub enum Value {
    /// SQL NULL.
    Null,
    /// Text, which the server converts to the type of the column.
    Text(String),
    /// A diagnostic message or JSON. In a non-Unicode database, each non-ASCII character is stored as `\uXXXX`.
    Message(String),
    /// Binary data.
    Bytes(Vec<u8>),
    /// A value in the database's binary format, as read from the replication log.
    Native {
        /// The database's id of the value's type.
        type_id: u32,
        /// The encoded value, or `None` for NULL.
        bytes: Option<Vec<u8>>,
    },
}

/// Fills a template's `{name}` holes: `sql!("SELECT {id} FROM {table}", table, id = &column.sql)`.
macro_rules! sql {
    (@part $name:ident) => { $name };
    (@part $name:ident $part:expr) => { $part };
    ($template:expr $(, $name:ident $(= $part:expr)?)* $(,)?) => {
        $crate::sql::Sql::fill_template($template, &[$((stringify!($name), $crate::sql::Sql::from(sql!(@part $name $($part)?)))),*])
    };
}
pub(crate) use sql;

impl Sql {
    /// Encloses `name` in `quote`, and doubles each `quote` inside it.
    pub fn quote_identifier(name: &str, quote: char) -> Self {
        Self::from_raw(format!("{quote}{}{quote}", name.replace(quote, &format!("{quote}{quote}"))))
    }

    /// Returns a placeholder that is bound to `text`.
    pub fn bind_text(text: impl Into<String>) -> Self {
        Value::Text(text.into()).into()
    }

    /// Returns a placeholder that is bound to `text`, or to NULL if it is `None`.
    pub fn bind_optional_text(text: Option<impl Into<String>>) -> Self {
        text.map_or(Value::Null.into(), Self::bind_text)
    }

    /// Turns each bound text into a [`Value::Message`].
    pub fn into_message(mut self) -> Self {
        for (_, value) in &mut self.values {
            if let Value::Text(text) = value {
                *value = Value::Message(std::mem::take(text));
            }
        }
        self
    }

    /// Concatenates `parts`, with `separator` between them.
    pub fn join(parts: impl IntoIterator<Item = impl Into<Self>>, separator: &'static str) -> Self {
        let mut joined = Self::default();
        for (index, part) in parts.into_iter().enumerate() {
            joined.text.push_str(if index == 0 { "" } else { separator });
            joined.append(part.into());
        }
        joined
    }

    /// Replaces each `{name}` hole of `template` with the entry of `parts` that has that name. Leading `--` comment
    /// lines are removed. Panics if a hole has no entry.
    pub fn fill_template(mut template: &'static str, parts: &[(&str, Self)]) -> Self {
        while template.starts_with("--") {
            template = template.split_once('\n').map_or("", |(_, rest)| rest);
        }
        let mut filled = Self::default();
        while let Some((before, hole)) = template.split_once('{') {
            let (name, after) = hole.split_once('}').expect("unclosed brace in SQL template");
            let (_, part) =
                parts.iter().find(|(part_name, _)| *part_name == name).expect("missing SQL template argument");
            filled.text.push_str(before);
            filled.append(part.clone());
            template = after;
        }
        filled.text.push_str(template);
        filled
    }

    /// Returns the text, with the result of `placeholder` for each value. Its first argument is the 1-based index.
    pub fn render(&self, placeholder: impl Fn(usize, &Value) -> String) -> String {
        let mut rendered = String::with_capacity(self.text.len());
        let mut copied_length = 0;
        for (index, (position, value)) in self.values.iter().enumerate() {
            rendered.push_str(&self.text[copied_length..*position]);
            rendered.push_str(&placeholder(index + 1, value));
            copied_length = *position;
        }
        rendered + &self.text[copied_length..]
    }

    /// Returns the text with `?` for each value.
    #[cfg(any(feature = "mysql", feature = "sqlite"))]
    pub fn render_with_question_marks(&self) -> String {
        self.render(|_, _| "?".into())
    }

    /// Formats the statement for an operator to run on `dialect`, whatever characters or bytes its values have.
    pub fn render_with_literals(&self, dialect: &super::Dialect) -> String {
        // The meaning of a backslash depends on the server's settings, and a control character is printed escaped.
        let needs_hex = |character: char| character == '\\' || character.is_control();
        self.render(|_, value| match value {
            Value::Bytes(bytes) => dialect.bytes_literal.replace("{digits}", &hex::encode(bytes)),
            Value::Text(text) if text.contains(needs_hex) => {
                dialect.hex_text_literal.replace("{digits}", &hex::encode(text))
            }
            _ => Self::from(value.clone()).to_string(),
        })
    }

    /// The bound values, in the order of their placeholders.
    pub fn values(&self) -> impl Iterator<Item = &Value> {
        self.values.iter().map(|(_, value)| value)
    }

    fn from_raw(text: String) -> Self {
        Self { text, values: Vec::new() }
    }

    fn append(&mut self, other: Self) {
        let offset = self.text.len();
        self.values.extend(other.values.into_iter().map(|(position, value)| (offset + position, value)));
        self.text.push_str(&other.text);
    }
}

/// Formats the statement with its values as literals, so that an operator can read and run it. For values from a
/// row, use [`Sql::render_with_literals`].
impl std::fmt::Display for Sql {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.render(|_, value| match value {
            Value::Null | Value::Native { bytes: None, .. } => "NULL".into(),
            Value::Text(text) | Value::Message(text) => format!("'{}'", text.replace('\'', "''")),
            Value::Bytes(bytes) | Value::Native { bytes: Some(bytes), .. } => format!("x'{}'", hex::encode(bytes)),
        }))
    }
}

impl From<&'static str> for Sql {
    fn from(text: &'static str) -> Self {
        Self::from_raw(text.into())
    }
}

impl From<&Self> for Sql {
    fn from(sql: &Self) -> Self {
        sql.clone()
    }
}

impl From<i64> for Sql {
    fn from(number: i64) -> Self {
        Self::from_raw(number.to_string())
    }
}

impl From<u64> for Sql {
    fn from(number: u64) -> Self {
        Self::from_raw(number.to_string())
    }
}

impl From<usize> for Sql {
    fn from(number: usize) -> Self {
        Self::from_raw(number.to_string())
    }
}

impl From<Option<i64>> for Sql {
    fn from(number: Option<i64>) -> Self {
        number.map_or("NULL".into(), Self::from)
    }
}

impl From<Value> for Sql {
    fn from(value: Value) -> Self {
        Self { text: String::new(), values: vec![(0, value)] }
    }
}

/// Returns the bytes that a binary column stores for `text`: 16 bytes if it is a UUID, otherwise its UTF-8 encoding.
pub fn encode_binary(text: &str) -> Vec<u8> {
    uuid::Uuid::try_parse(text).map_or_else(|_| text.into(), Vec::from)
}

#[cfg(test)]
mod tests {
    use outboxd_client::{Dialect, Inbox};

    use super::*;

    #[test]
    fn identifiers_are_quoted_as_in_the_client() {
        let table_name = "a\"b`c'd\\ 주문";
        for (dialect, quote) in [(Dialect::Postgres, '"'), (Dialect::MySql, '`'), (Dialect::Sqlite, '"')] {
            let identifier = Sql::quote_identifier(table_name, quote).render(|_, _| String::new());
            let client_schema = Inbox::new("billing").table(table_name).schema(dialect);
            assert!(client_schema.contains(&identifier), "expected {identifier} in {client_schema}");
        }
    }

    #[test]
    fn nested_values_are_numbered_in_text_order() {
        let condition = Sql::join([Sql::bind_text("it's"), Sql::bind_optional_text(None::<&str>)], ", ");
        let query = sql!(
            "-- A {comment}.\nSELECT {first} WHERE a IN ({condition})",
            condition,
            first = Value::Bytes(vec![255])
        );
        assert_eq!(query.render(|index, _| format!("${index}")), "SELECT $1 WHERE a IN ($2, $3)");
        assert_eq!(query.to_string(), "SELECT x'ff' WHERE a IN ('it''s', NULL)");
    }

    #[test]
    fn identifier_is_quoted_and_not_expanded_as_a_template() {
        let table = Sql::quote_identifier("a`{table}", '`');
        assert_eq!(sql!("SELECT 1 FROM {table}", table).to_string(), "SELECT 1 FROM `a``{table}`");
    }

    #[test]
    fn uuid_is_encoded_as_16_bytes_and_other_text_as_utf8() {
        assert_eq!(encode_binary("01010101-0101-0101-0101-010101010101"), [1; 16]);
        assert_eq!(encode_binary("order-1"), b"order-1");
    }
}
