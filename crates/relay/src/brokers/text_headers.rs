//! Header validation for protocols whose headers are lines of text.

use super::reject_event;
use crate::Result;

/// Rejects a `value` with a control character, because a line break would start another header, or with leading or
/// trailing whitespace, because receivers trim it.
pub fn check_value(name: &str, value: &str) -> Result<()> {
    // Unlike `any`, `fold` has no early exit, so the compiler vectorises it.
    if value.bytes().fold(false, |found, byte| found | (byte.is_ascii_control() & (byte != b'\t'))) {
        return Err(reject_event(format!(
            "header {name:?} has a line break or control character, which the protocol cannot carry"
        )));
    }
    if value.trim_ascii().len() != value.len() {
        return Err(reject_event(format!(
            "header {name:?} starts or ends with a space, which the protocol would drop"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_and_surrounding_whitespace_are_rejected() {
        for value in ["", "a b", "a\tb", "주문"] {
            assert_eq!(check_value("name", value), Ok(()), "{value:?}");
        }
        for (value, expected_reason) in
            [("a\r\nb", "line break"), ("a\x7f", "control character"), (" a", "space"), ("a\t", "space")]
        {
            assert!(check_value("name", value).unwrap_err().message().contains(expected_reason), "{value:?}");
        }
    }
}
