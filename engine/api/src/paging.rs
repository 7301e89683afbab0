//! E2B's paged lists: a bare array, with the cursor in a header.

use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{ApiError, ApiResult};

const LONGEST_PAGE: u32 = 100;

pub(crate) struct Page<T> {
    items: Vec<T>,
    next_token: Option<String>,
}

/// Sorts by a unique key and cuts out one page. The cursor is the last key, so deleting items shifts nothing.
pub(crate) fn page<T, K: Ord + Serialize + DeserializeOwned>(
    mut items: Vec<T>,
    key: impl Fn(&T) -> K,
    limit: Option<u32>,
    next_token: Option<&str>,
) -> ApiResult<Page<T>> {
    let limit = length(limit)?;
    if let Some(last) = cursor::<K>(next_token)? {
        items.retain(|item| key(item) > last);
    }
    items.sort_by_cached_key(&key);
    Ok(cut(items, key, limit))
}

pub(crate) fn length(limit: Option<u32>) -> ApiResult<usize> {
    match limit {
        Some(0) => Err(ApiError::bad_request("limit must be at least 1")),
        limit => Ok(limit.unwrap_or(LONGEST_PAGE).min(LONGEST_PAGE) as usize),
    }
}

/// The key of the last item on the page before.
pub(crate) fn cursor<K: DeserializeOwned>(next_token: Option<&str>) -> ApiResult<Option<K>> {
    let Some(token) = next_token.filter(|token| !token.is_empty()) else {
        return Ok(None);
    };
    let last = BASE64_URL_SAFE_NO_PAD
        .decode(token)
        .ok()
        .and_then(|json| serde_json::from_slice(&json).ok());
    last.map(Some)
        .ok_or_else(|| ApiError::bad_request("nextToken is not one that this list gave"))
}

/// A page from the front of `items`, which are in order. There is a next page if any are left over.
pub(crate) fn cut<T, K: Serialize>(
    mut items: Vec<T>,
    key: impl Fn(&T) -> K,
    limit: usize,
) -> Page<T> {
    let last = (items.len() > limit).then(|| key(&items[limit - 1]));
    let next_token = last
        .and_then(|last| serde_json::to_vec(&last).ok())
        .map(|json| BASE64_URL_SAFE_NO_PAD.encode(json));
    items.truncate(limit);
    Page { items, next_token }
}

impl<T> Page<T> {
    pub(crate) fn map<U>(self, convert: impl FnMut(T) -> U) -> Page<U> {
        Page {
            items: self.items.into_iter().map(convert).collect(),
            next_token: self.next_token,
        }
    }
}

impl<T: Serialize> IntoResponse for Page<T> {
    fn into_response(self) -> Response {
        (
            self.next_token.map(|token| [("x-next-token", token)]),
            axum::Json(self.items),
        )
            .into_response()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deleting_between_pages_skips_nothing() {
        let first = page(vec![4, 2, 5, 1, 3], |n| *n, Some(2), None).unwrap();
        assert_eq!(first.items, [1, 2]);
        let second = page(vec![3, 4, 5], |n| *n, Some(3), first.next_token.as_deref()).unwrap();
        assert_eq!((second.items, second.next_token), (vec![3, 4, 5], None));
        assert!(page(vec![1], |n| *n, None, Some("nonsense")).is_err());
    }
}
