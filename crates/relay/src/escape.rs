//! Escapes the characters that a terminal interprets, in text that may come from a row or a broker.

use std::borrow::Cow;

/// Replaces each control or bidirectional formatting character, except newline and tab, with `\uXXXX`.
///
/// That is JSON's escape syntax, so serialised JSON stays valid and decodes to the same value.
pub fn escape_controls(text: &str) -> Cow<'_, str> {
    if !text.contains(needs_escape) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if needs_escape(character) {
            escaped.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            escaped.push(character);
        }
    }
    Cow::Owned(escaped)
}

fn needs_escape(character: char) -> bool {
    match character {
        '\n' | '\t' => false,
        // Unicode's Bidi_Control characters, and the line and paragraph separators.
        '\u{061c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => true,
        _ => character.is_control(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_other_than_newline_and_tab_are_escaped() {
        assert_eq!(escape_controls("é\x1b[0m\u{202e}\n\t"), "é\\u001b[0m\\u202e\n\t");
    }
}
