//! The version of what outboxd stores. Each table that `init` creates has it in its comment.

use std::fmt::Display;

use outboxd_core::Error;

use crate::Result;

/// The newest stored format that this build supports.
pub const FORMAT_VERSION: i64 = 2;

/// Fails if `comment` names an unsupported format. A comment with no version passes: outboxd did not create that table,
/// or the comment was lost.
pub fn require_supported_version_comment(table: impl Display, comment: &str) -> Result<()> {
    let parse_version =
        |(_, rest): (&str, &str)| rest.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok();
    match comment.split_once("outboxd format ").and_then(parse_version) {
        Some(version) => require_supported_version(table, version),
        None => Ok(()),
    }
}

/// Fails if `version` is newer than [`FORMAT_VERSION`].
pub fn require_supported_version(table: impl Display, version: i64) -> Result<()> {
    if version <= FORMAT_VERSION {
        return Ok(());
    }
    let message = format!("{table} is in format {version}, and this outboxd knows format {FORMAT_VERSION}");
    Err(Error::needs_operator("unsupported_format_version", message, "Upgrade outboxd"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_comment_with_a_newer_version_is_rejected() {
        let get_error_code =
            |comment: &str| require_supported_version_comment("outbox", comment).err().map(|error| error.code());
        for comment in ["", "orders", "outboxd format 1", "/* outboxd format 2 */"] {
            assert_eq!(get_error_code(comment), None, "{comment}");
        }
        assert_eq!(get_error_code("/* outboxd format 10 */"), Some("unsupported_format_version"));
    }
}
