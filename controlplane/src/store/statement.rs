//! Statements that mean the same to SQLite and to PostgreSQL.

use jiff::Timestamp;
use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, AssertSqlSafe};

/// A statement with the values of `$1`, `$2` and so on.
macro_rules! sql {
    ($text:expr $(, $value:expr)* $(,)?) => {
        $crate::store::Statement::new($text, vec![$($crate::store::Value::from($value)),*])
    };
}
pub(crate) use sql;

/// Its text is made only of constants, so no value can become SQL.
pub(crate) struct Statement {
    text: String,
    values: Vec<Value>,
}

/// PostgreSQL wants even a null to have a type.
pub(crate) enum Value {
    Integer(Option<i64>),
    Text(Option<String>),
    Bytes(Vec<u8>),
}

impl Statement {
    pub(crate) fn new(text: &'static str, values: Vec<Value>) -> Self {
        Self { text: text.to_owned(), values }
    }

    pub(crate) fn then(mut self, text: &'static str) -> Self {
        self.text.push_str(text);
        self
    }

    /// Adds `text` with each `?` standing for `value`, if there is one.
    pub(crate) fn when(mut self, text: &'static str, value: Option<impl Into<Value>>) -> Self {
        if let Some(value) = value {
            let placeholder = self.hold(value.into());
            self.text.push_str(&text.replace('?', &placeholder));
        }
        self
    }

    /// Adds `(a, b, c)`.
    pub(crate) fn list(self, values: impl IntoIterator<Item = impl Into<Value>>) -> Self {
        self.rows([values])
    }

    /// Adds `(a, b), (c, d)`.
    pub(crate) fn rows(mut self, rows: impl IntoIterator<Item = impl IntoIterator<Item = impl Into<Value>>>) -> Self {
        let mut tuples = Vec::new();
        for row in rows {
            let placeholders: Vec<_> = row.into_iter().map(|value| self.hold(value.into())).collect();
            tuples.push(format!("({})", placeholders.join(", ")));
        }
        self.text.push_str(&tuples.join(", "));
        self
    }

    fn hold(&mut self, value: Value) -> String {
        self.values.push(value);
        format!("${}", self.values.len())
    }

    pub(super) fn into_query(self) -> Query<'static, Any, AnyArguments> {
        self.values.into_iter().fold(sqlx::query(AssertSqlSafe(self.text)), |query, value| match value {
            Value::Integer(integer) => query.bind(integer),
            Value::Text(text) => query.bind(text.as_deref().map(storable)),
            Value::Bytes(bytes) => query.bind(bytes),
        })
    }
}

/// PostgreSQL's text cannot hold NUL.
pub(crate) fn storable(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}

macro_rules! values {
    ($($value:ident: $type:ty => $stored:expr,)*) => {
        $(impl From<$type> for Value {
            fn from($value: $type) -> Self {
                $stored
            }
        })*
    };
}

values! {
    integer: i64 => Self::Integer(Some(integer)),
    integer: Option<i64> => Self::Integer(integer),
    integer: u64 => Self::Integer(Some(integer.try_into().unwrap_or(i64::MAX))),
    time: Timestamp => Self::Integer(Some(time.as_millisecond())),
    text: &str => Self::Text(Some(text.to_owned())),
    text: &String => Self::Text(Some(text.clone())),
    text: String => Self::Text(Some(text)),
    text: Option<String> => Self::Text(text),
    bytes: Vec<u8> => Self::Bytes(bytes),
}
