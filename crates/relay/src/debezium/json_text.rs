//! Processes JSON as text, where parsing it would lose the formatting of its numbers.

/// Splits `json` into tokens: whole strings, whole numbers, and every other character separately.
pub fn tokenize_json(mut json: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let first = json.chars().next()?;
        let mut is_escaped = true;
        let is_closing_quote = |next| {
            let was_escaped = std::mem::take(&mut is_escaped);
            is_escaped = !was_escaped && next == '\\';
            !was_escaped && next == '"'
        };
        let length = match first {
            '"' => json.find(is_closing_quote).map_or(json.len(), |end| end + 1),
            '-' | '0'..='9' => {
                json.find(|next: char| !next.is_ascii_digit() && !"+-.eE".contains(next)).unwrap_or(json.len())
            }
            _ => first.len_utf8(),
        };
        let (token, rest) = json.split_at(length);
        json = rest;
        Some(token)
    })
}

/// Converts `json` from the server's formatting to the one that Debezium gives JSON from a binlog.
pub fn compact_json(json: &str) -> String {
    let mut compact = String::with_capacity(json.len());
    for token in tokenize_json(json).filter(|token| *token != " ") {
        // A number that the server would not print this way as a double is a decimal, and is left unchanged.
        let is_double = |number: &f64| {
            token.contains('e') || token.contains('.') && token.trim_end_matches(".0") == number.to_string()
        };
        match token.parse().ok().filter(is_double) {
            // Debezium never writes an exponent, and prints a whole number's exact digits instead of the shortest form.
            Some(number) if number.fract() != 0.0 => compact += &number.to_string(),
            Some(number) => compact += &format!("{number:.*}", usize::from(number.abs() < 1e15)),
            None => compact += token,
        }
    }
    compact
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compaction_keeps_strings_and_decimals_and_expands_exponents() {
        assert_eq!(compact_json(r#"{"a \" b": [1.50, 1e3, 2.5e-3, 7]}"#), r#"{"a \" b":[1.50,1000.0,0.0025,7]}"#);
    }
}
