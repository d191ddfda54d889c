//! Lists, a page at a time. A cursor is the last item's sort key, so it stays valid if that item
//! is removed.

use std::fmt::Display;
use std::str::FromStr;

use axum::Json;

use crate::problem::check_range;
use crate::{Code, Result};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 1000;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The most items to return. The default is 100.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<usize>,
    /// The `next` of the page before.
    pub after: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// The cursor for the next page, or null on the last.
    pub next: Option<String>,
}

impl Paging {
    pub fn limit(&self) -> Result<usize> {
        check_range(
            "the limit",
            self.limit.unwrap_or(DEFAULT_LIMIT),
            1..=MAX_LIMIT,
        )
    }

    /// `items` come with their cursors, in any order.
    pub fn page<Cursor: Ord + FromStr + Display, Item, Description>(
        &self,
        items: impl IntoIterator<Item = (Cursor, Item)>,
        describe: impl Fn(Item) -> Description,
    ) -> Result<Json<Page<Description>>> {
        let limit = self.limit()?;
        let after = self
            .after
            .as_deref()
            .map(Cursor::from_str)
            .transpose()
            .map_err(|_| Code::Invalid.because("`after` is no cursor of this list"))?;
        let is_later =
            |(cursor, _): &(Cursor, Item)| after.as_ref().is_none_or(|after| cursor > after);
        let mut items = Vec::from_iter(items.into_iter().filter(is_later));
        items.sort_by(|one, other| one.0.cmp(&other.0));
        let next = (items.len() > limit).then(|| items[limit - 1].0.to_string());
        let items = items
            .into_iter()
            .take(limit)
            .map(|(_, item)| describe(item))
            .collect();
        Ok(Json(Page { items, next }))
    }
}
