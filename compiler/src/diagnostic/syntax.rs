//! The next step after a TOML syntax error. The parser says what it expected, which is not always what was forgotten.

use super::is_invisible;

/// `rest` is the text from the error's place to the end of its line.
pub(crate) fn help(message: &str, rest: &str) -> Option<String> {
    look_alike(rest).or_else(|| slip(message, rest).map(str::to_owned))
}

/// Text pasted from a page or a chat brings characters that look right and are not.
fn look_alike(text: &str) -> Option<String> {
    text.chars().find_map(|c| match c {
        '\u{2018}' | '\u{2019}' | '\u{201c}' | '\u{201d}' => Some("this line has curly quotes; use `\"`".to_owned()),
        '\r' => Some("a line ends in a lone carriage return; save the file with LF or CRLF line ends".to_owned()),
        _ if is_invisible(c) => {
            Some(format!("this line has the invisible character U+{:04X}; remove it", u32::from(c)))
        }
        _ => None,
    })
}

fn slip(message: &str, rest: &str) -> Option<&'static str> {
    match message.split(',').next()? {
        _ if ["<<<<<<<", "=======", ">>>>>>>"].iter().any(|marker| rest.starts_with(marker)) => {
            Some("this marks a merge conflict; finish the merge")
        }
        "string values must be quoted" => Some("put it in quotes"),
        "invalid basic string" | "invalid literal string" => Some("close the quote on the line that opens it"),
        "missing comma between array elements" => Some("add a comma before this, or close the list above with `]`"),
        _ => None,
    }
}
