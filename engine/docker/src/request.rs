//! Reading queries and bodies as Docker's daemon does.

use std::str::FromStr;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, Result};

const MOST_JSON_BYTES: usize = 4 << 20;

pub(crate) type Request = http::Request<Body>;

pub(crate) struct Query(Vec<(String, String)>);

impl Query {
    pub fn of(request: &Request) -> Self {
        let text = request.uri().query().unwrap_or_default();
        Self(serde_urlencoded::from_str(text).unwrap_or_default())
    }

    /// The values that are not empty.
    pub fn all<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> {
        let pairs = self.0.iter();
        pairs
            .filter(move |(key, value)| key == name && !value.is_empty())
            .map(|(_, value)| value.as_str())
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.all(name).next()
    }

    pub fn flag(&self, name: &str) -> bool {
        self.text(name)
            .is_some_and(|value| !["0", "no", "false", "none"].contains(&&*value.to_lowercase()))
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: &str| {
            text.parse()
                .map_err(|_| Error::invalid(format!("{name}={text} is not a valid number")))
        };
        self.text(name).map(parse).transpose()
    }

    pub fn json<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        let parsed = serde_json::from_str::<Option<T>>(self.text(name).unwrap_or("null"));
        let invalid = |error| Error::invalid(format!("invalid {name}: {error}"));
        Ok(parsed.map_err(invalid)?.unwrap_or_default())
    }
}

/// No body, and `null`, read as `{}`.
pub(crate) async fn read_json(request: &mut Request) -> Result<Value> {
    let body = std::mem::take(request.body_mut());
    let bytes = axum::body::to_bytes(body, MOST_JSON_BYTES)
        .await
        .map_err(|error| Error::invalid(format!("cannot read a body of up to 4 MiB: {error}")))?;
    let value = match bytes.trim_ascii() {
        b"" => Value::Null,
        text => serde_json::from_slice(text).map_err(invalid_json)?,
    };
    match value {
        Value::Null => Ok(Value::Object(Default::default())),
        Value::Object(_) => Ok(value),
        _ => Err(Error::invalid("invalid JSON: the body must be an object")),
    }
}

pub(crate) fn typed<T: DeserializeOwned>(value: Value) -> Result<T> {
    serde_json::from_value(value).map_err(invalid_json)
}

fn invalid_json(error: serde_json::Error) -> Error {
    Error::invalid(format!("invalid JSON: {error}"))
}

pub(crate) fn json(body: impl Serialize) -> Response {
    axum::Json(body).into_response()
}

pub(crate) fn created(body: impl Serialize) -> Response {
    (http::StatusCode::CREATED, axum::Json(body)).into_response()
}

/// Docker's clients send an empty text for one that is not set.
pub(crate) fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}
