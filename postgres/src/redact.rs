//! Keeping the literal after the keyword `PASSWORD` out of the audit trail.
//!
//! Whatever is left out must be a literal to the server too, or this would be a way to hide a statement. So the text is
//! split into tokens as the server does it, and where that depends on a setting, the rest is left as it is.

use std::borrow::Cow;
use std::ops::Range;

const KEYWORD: &[u8] = b"password";

/// Dollar quotes within dollar quotes are searched so deep: a `DO` block, and a statement that it executes.
const MAX_DEPTH: u8 = 2;

pub(crate) fn passwords(sql: &[u8]) -> Cow<'_, [u8]> {
    if !sql.windows(KEYWORD.len()).any(|window| window.eq_ignore_ascii_case(KEYWORD)) {
        return sql.into();
    }
    // In encodings such as Shift JIS, the second of these may be part of a letter.
    let doubtful = sql.windows(2).position(|pair| !pair[0].is_ascii() && br"@[\]^`{|}~".contains(&pair[1]));
    let (mut secrets, mut shown, mut at) = (Vec::new(), Vec::new(), 0);
    find(sql, 0, MAX_DEPTH, &mut secrets);
    for secret in secrets.into_iter().take_while(|secret| doubtful.is_none_or(|doubt| secret.start <= doubt)) {
        shown.extend_from_slice(&sql[at..secret.start]);
        shown.extend_from_slice(b"'***'");
        at = secret.end;
    }
    shown.extend_from_slice(&sql[at..]);
    shown.into()
}

/// Adds the places of the secrets in `sql[at..]`, in order.
fn find(sql: &[u8], mut at: usize, depth: u8, secrets: &mut Vec<Range<usize>>) {
    let mut expected = false;
    while at < sql.len() {
        let (token, length) = token(&sql[at..]);
        let place = at..at + length;
        match &token {
            Token::Gap => {}
            // A literal may go on in another, on the next line.
            Token::Quoted { .. } | Token::Dollars { .. } if expected => secrets.push(place),
            Token::Dollars { body } if depth > 0 => find(&sql[..at + body.end], at + body.start, depth - 1, secrets),
            _ => expected = sql[place].eq_ignore_ascii_case(KEYWORD),
        }
        if let Token::Quoted { certain: false } = token {
            return;
        }
        at += length;
    }
}

enum Token {
    /// Space or a comment.
    Gap,
    /// If it is not `certain`, it may go on past here.
    Quoted {
        certain: bool,
    },
    Dollars {
        body: Range<usize>,
    },
    Other,
}

/// The first token of `sql`, and its length. One that is never closed takes all the rest.
fn token(sql: &[u8]) -> (Token, usize) {
    let span = |from: usize, within: fn(u8) -> bool| from + sql[from..].iter().take_while(|&&b| within(b)).count();
    match sql {
        [b'-', b'-', ..] => (Token::Gap, span(0, |byte| byte != b'\n' && byte != b'\r')),
        [b'/', b'*', ..] => (Token::Gap, comment(sql)),
        [b'\'', ..] => quoted(sql, 1, false),
        [b'e' | b'E', b'\'', ..] => quoted(sql, 2, true),
        [b'u' | b'U', b'&', b'\'', ..] => quoted(sql, 3, false),
        [b'"', ..] => (Token::Other, sql.len().min(span(1, |byte| byte != b'"') + 1)),
        [b'$', next, ..] if !next.is_ascii_digit() => match sql.get(..=span(1, is_word)) {
            Some(tag @ [_, .., b'$']) => {
                let length = sql[tag.len()..].windows(tag.len()).position(|window| window == tag);
                let end = length.map_or(sql.len(), |length| tag.len() + length);
                (Token::Dollars { body: tag.len()..end }, sql.len().min(end + tag.len()))
            }
            _ => (Token::Other, 1),
        },
        [b' ' | b'\t'..=b'\r', ..] => (Token::Gap, 1),
        [first, ..] if is_word(*first) && !first.is_ascii_digit() => {
            (Token::Other, span(0, |b| is_word(b) || b == b'$'))
        }
        _ => (Token::Other, 1),
    }
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii()
}

fn comment(sql: &[u8]) -> usize {
    let (mut at, mut depth) = (2, 1);
    while depth > 0 && at < sql.len() {
        (at, depth) = match sql[at..] {
            [b'/', b'*', ..] => (at + 2, depth + 1),
            [b'*', b'/', ..] => (at + 2, depth - 1),
            _ => (at + 1, depth),
        };
    }
    at
}

/// Outside `E'...'`, whether a backslash escapes a quote depends on `standard_conforming_strings`.
fn quoted(sql: &[u8], mut at: usize, escapes: bool) -> (Token, usize) {
    loop {
        at += match sql[at..] {
            [] => return (Token::Quoted { certain: true }, at),
            [b'\\', b'\'', ..] if !escapes || !sql[at - 1].is_ascii() => {
                return (Token::Quoted { certain: false }, at + 2);
            }
            [b'\\', b'\\', b'\'', ..] if !sql[at - 1].is_ascii() => return (Token::Quoted { certain: false }, at + 3),
            [b'\\', _, ..] if sql[at - 1].is_ascii() => 2,
            [b'\'', b'\'', ..] => 2,
            [b'\'', ..] => return (Token::Quoted { certain: true }, at + 1),
            _ => 1,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(sql: &str) -> String {
        String::from_utf8_lossy(&passwords(sql.as_bytes())).into_owned()
    }

    #[test]
    fn a_password_is_left_out_however_it_is_quoted() {
        for literal in
            ["'se''cret'", r"E'se\'cret'", "U&'secret'", "$$se'cret$$", "$a$se$$cret$a$", r"'secret\'", "'é@t'"]
        {
            let around = |literal| format!("alter role \"o'é\" PassWord/* /* ' */ */ --'\n{literal} login; select 'x'");
            assert_eq!(shown(&around(literal)), around("'***'"));
        }
        assert_eq!(shown("create role a password 'se'\n'cret'"), "create role a password '***'\n'***'");
        assert_eq!(shown("create role a password'cut sho"), "create role a password'***'");
        assert_eq!(
            shown("do $$begin create role a password 'x'; end$$"),
            "do $$begin create role a password '***'; end$$"
        );
    }

    #[test]
    fn nothing_that_the_server_could_run_is_left_out() {
        for sql in [
            r#"select 1 as "password '"; drop table t; --'"#,
            "select 1 -- password '\n; drop table t; --'",
            "select 1 /* password ' */; drop table t; --'",
            "select 'password '; drop table t; --'",
            r"select '\' password '; drop table t; --'",
            r"select E'é\' ' password '; drop table t; --'",
            "select 1 as é|$a$ /* $a$ password ' */; drop table t; --'",
            "select password, 'x', my_password 'y' from t",
        ] {
            assert_eq!(shown(sql), sql);
        }
        let inner = |secret| format!("select $$ password {secret}$$; drop table t; --'");
        assert_eq!(shown(&inner("'")), inner("'***'"));
    }
}
