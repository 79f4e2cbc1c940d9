//! The console's JSON API, which exposes the admin operations.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, FromRequestParts, Query, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router, middleware};
use futures_util::future::join_all;
use jiff::Timestamp;
use outboxd_core::{Error, ErrorKind, Event, strip_quotation};
use outboxd_relay::admin::diagnostics::{LockWait, abort_on_lock_wait};
use outboxd_relay::admin::{self, Admin, EventMatch, EventView, HeldKeyQuery, HeldSelector};
use outboxd_relay::{Finding, RelayState};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Console;
use super::access::{self, Access};
use super::hint::split_hint;
use crate::relay_spec::RelaySpec;
use crate::telemetry::Monitor;

const MAX_REQUEST_BODY_BYTES: usize = 16 << 10;
const SEARCH_TIMEOUT: Duration = Duration::from_secs(5);

/// Builds the routes under `/api`, each of which requires authorization.
pub fn build_routes(console: &Arc<Console>) -> Router<Arc<Console>> {
    Router::new()
        .route("/overview", get(get_overview))
        .route("/history", get(get_history))
        .route("/held", get(list_held_keys))
        .route("/held/keys", get(get_held_key_page))
        .route("/held/event", get(get_held_event))
        .route("/held/retry", post(retry_held_events))
        .route("/held/discard", post(discard_held_event))
        .route("/events", get(find_events))
        .route("/doctor", get(run_doctor))
        .layer(middleware::map_response(convert_rejection_to_json))
        .layer(DefaultBodyLimit::max(MAX_REQUEST_BODY_BYTES))
        .layer(middleware::from_fn_with_state(console.clone(), access::authorize_request))
}

/// The query parameter that selects one outbox.
#[derive(Deserialize)]
pub struct OutboxSelector {
    /// The outbox's label.
    pub outbox: Option<String>,
}

/// An error response: its status code and its JSON body.
pub struct ApiError(StatusCode, Value);

type ApiResult = Result<Json<Value>, ApiError>;

async fn get_overview(State(console): State<Arc<Console>>, Extension(access): Extension<Access>) -> ApiResult {
    let describe_outbox = async |monitor: &Arc<Monitor>| {
        let status = monitor.get_status().await;
        let role = match monitor.get_stats().state {
            state if state.has_lease() => "leader",
            RelayState::Standby => "standby",
            _ => "none",
        };
        let name = &monitor.spec.label;
        let problem = monitor.get_readiness_error();
        json!({ "name": name, "role": role, "problem": problem, "status": status.as_deref().ok(), "status_error": status.as_ref().err() })
    };
    let outboxes = join_all(console.monitors.iter().map(describe_outbox)).await;
    build_response(json!({ "version": env!("CARGO_PKG_VERSION"), "access": access, "outboxes": outboxes }), access)
}

async fn get_history(context: RequestContext) -> ApiResult {
    build_response(json!(context.monitor.get_history()), context.access)
}

async fn list_held_keys(context: RequestContext) -> ApiResult {
    let max_attempts = context.monitor.spec.options.limits.max_attempts;
    context
        .read_with_admin(async |admin| {
            Ok(json!(admin.list_held_keys(HeldKeyQuery::default(), max_attempts).await?.keys))
        })
        .await
}

#[derive(Deserialize)]
struct PageRequest {
    #[serde(default)]
    q: String,
    #[serde(default)]
    after_seq: i64,
}

async fn get_held_key_page(
    context: RequestContext,
    Query(PageRequest { q, after_seq }): Query<PageRequest>,
) -> ApiResult {
    let max_attempts = context.monitor.spec.options.limits.max_attempts;
    let search = Some(q.trim()).filter(|text| !text.is_empty());
    let include_reasons = context.access == Access::Full;
    let query = HeldKeyQuery { search, include_reasons, after_seq, ..HeldKeyQuery::default() };
    context.read_with_admin(async |admin| Ok(json!(admin.list_held_keys(query, max_attempts).await?))).await
}

#[derive(Deserialize)]
struct HeldEventRequest {
    id: String,
    /// Required where several held events have this id.
    seq: Option<i64>,
}

async fn get_held_event(
    context: RequestContext,
    Query(HeldEventRequest { id, seq }): Query<HeldEventRequest>,
) -> ApiResult {
    context.read_with_admin(async |admin| {
        let held = admin.get_held_event(HeldSelector { id: &id, seq }).await?;
        Ok(json!({ "event": serialize_event(&held.event, held.occurred_at, context.access), "repair": held.repair_statement }))
    })
    .await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RetryRequest {
    id: Option<String>,
    seq: Option<i64>,
}

async fn retry_held_events(context: RequestContext, Json(RetryRequest { id, seq }): Json<RetryRequest>) -> ApiResult {
    if id.is_none() && seq.is_some() {
        return Err(ApiError::new(
            StatusCode::UNPROCESSABLE_ENTITY,
            "invalid_request",
            "seq is given without id",
            "Send the event's id too",
        ));
    }
    context
        .with_admin(async |admin| {
            let result = match &id {
                Some(id) => admin.retry_event(HeldSelector { id, seq }).await?,
                None => admin.retry_all().await?,
            };
            Ok(json!({ "outcome": result.describe_retry() }))
        })
        .await
}

async fn discard_held_event(
    context: RequestContext,
    Json(HeldEventRequest { id, seq }): Json<HeldEventRequest>,
) -> ApiResult {
    context
        .with_admin(async |admin| {
            let result = admin.discard_event(HeldSelector { id: &id, seq }).await?;
            tracing::info!(
                code = "discard_requested",
                event_id = id,
                "the console requested the discard of event {id:?} of {}",
                context.monitor.spec.label
            );
            let is_discarded = result.is_discarded();
            Ok(json!({ "outcome": result.describe_discard(), "is_discarded": is_discarded }))
        })
        .await
}

#[derive(Deserialize)]
struct SearchRequest {
    q: String,
}

async fn find_events(context: RequestContext, Query(SearchRequest { q }): Query<SearchRequest>) -> ApiResult {
    context
        .read_with_admin(async |admin| {
            let mut events = Vec::new();
            let on_match = |EventMatch { event, occurred_at, state, outcome, matched_by, held_seq }| {
                let mut event = serialize_event(&event, occurred_at, context.access);
                event["state"] = json!(state);
                event["outcome"] = json!(outcome);
                event["matched_by"] = json!(matched_by);
                event["held_seq"] = json!(held_seq);
                events.push(event);
            };
            let is_complete = admin.find_events(&q, SEARCH_TIMEOUT, on_match).await?;
            Ok(json!({ "events": events, "is_complete": is_complete }))
        })
        .await
}

async fn run_doctor(context: RequestContext) -> ApiResult {
    let RelaySpec { config, destination, options, .. } = &context.monitor.spec;
    let result = context.run_read(admin::doctor(config, Some(destination), options)).await;
    let findings = result.unwrap_or_else(|lock_wait| vec![lock_wait.into()]);
    let serialize_finding = |finding: &Finding| {
        let mut value = json!(finding);
        value["remedy_parts"] = json!(split_hint(&finding.hint));
        value
    };
    build_response(findings.iter().map(serialize_finding).collect(), context.access)
}

/// Converts a rejection by an axum extractor, which is plain text, to an [`ApiError`].
async fn convert_rejection_to_json(response: Response) -> Response {
    let is_text = response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/plain"));
    if !is_text {
        return response;
    }
    let status = response.status();
    let message = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap_or_default();
    let hint = r#"Send a GET's parameters in the query, and a POST's as application/json, such as {"id": "7"}"#;
    ApiError::new(status, "invalid_request", &String::from_utf8_lossy(&message), hint).into_response()
}

fn serialize_event(event: &Event, occurred_at: Option<Timestamp>, access: Access) -> Value {
    const MAX_PAYLOAD_PREVIEW_BYTES: usize = 16 << 10;
    let size = event.payload.as_ref().map_or(0, Vec::len);
    let preview_limit = (access == Access::Full).then_some(MAX_PAYLOAD_PREVIEW_BYTES);
    let mut view = json!(EventView::new(event, occurred_at, preview_limit));
    view["size"] = json!(size);
    if let Some(limit) = preview_limit {
        view["is_cut"] = json!(size > limit);
    }
    view
}

/// Without full access, removes the quoted part of each error message in `value`, since it may contain event data.
fn build_response(mut value: Value, access: Access) -> ApiResult {
    const ERROR_MESSAGE_KEYS: [&str; 5] = ["cause", "reason", "held_reason", "problem", "trouble"];
    fn redact_error_messages(value: &mut Value) {
        match value {
            Value::Array(items) => {
                for item in items {
                    redact_error_messages(item);
                }
            }
            Value::Object(members) => {
                for (name, member) in members.iter_mut() {
                    match member {
                        Value::String(text) if ERROR_MESSAGE_KEYS.contains(&name.as_str()) => {
                            text.truncate(strip_quotation(text).len())
                        }
                        _ => redact_error_messages(member),
                    }
                }
            }
            _ => {}
        }
    }
    if access != Access::Full {
        redact_error_messages(&mut value);
    }
    Ok(Json(value))
}

/// A request about one outbox.
struct RequestContext {
    console: Arc<Console>,
    monitor: Arc<Monitor>,
    access: Access,
}

impl RequestContext {
    async fn with_admin(&self, operation: impl AsyncFnOnce(&mut Admin) -> Result<Value, Error>) -> ApiResult {
        let _permit = self.console.query_permits.acquire().await;
        let mut admin = Admin::connect(&self.monitor.spec.config).await?;
        build_response(operation(&mut admin).await?, self.access)
    }

    /// Like [`Self::with_admin`], for a request that changes nothing, and so can be aborted on a lock wait.
    async fn read_with_admin(&self, read: impl AsyncFnOnce(&mut Admin) -> Result<Value, Error>) -> ApiResult {
        let operation = async {
            let mut admin = Admin::connect(&self.monitor.spec.config).await?;
            read(&mut admin).await
        };
        let result = self.run_read(operation).await.map_err(Error::from)?;
        build_response(result?, self.access)
    }

    /// Does not start `operation` during a known lock wait, since each poll of a page would leave a blocked session.
    async fn run_read<T>(&self, operation: impl Future<Output = T>) -> Result<T, LockWait> {
        if let Some(lock_wait) = self.monitor.get_lock_wait().await {
            return Err(lock_wait);
        }
        let _permit = self.console.query_permits.acquire().await;
        abort_on_lock_wait(&self.monitor.spec.config, operation).await
    }
}

impl FromRequestParts<Arc<Console>> for RequestContext {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, console: &Arc<Console>) -> Result<Self, ApiError> {
        let outbox_name = Query::<OutboxSelector>::try_from_uri(&parts.uri).ok().and_then(|selector| selector.0.outbox);
        let monitor = match (outbox_name, &*console.monitors) {
            (None, [only]) => Some(only),
            (name, monitors) => monitors.iter().find(|monitor| Some(&monitor.spec.label) == name.as_ref()),
        };
        let not_found_error = || {
            ApiError::new(
                StatusCode::NOT_FOUND,
                "outbox_not_found",
                "there is no such outbox",
                "Add ?outbox= and a name from api/overview",
            )
        };
        let access = parts.extensions.get().copied().unwrap_or(Access::ReadOnly);
        Ok(Self { monitor: monitor.ok_or_else(not_found_error)?.clone(), console: console.clone(), access })
    }
}

impl ApiError {
    /// Creates a response whose body has `code`, `message` as `cause`, and `hint` as `remedy`.
    pub fn new(status: StatusCode, code: &str, message: &str, hint: &str) -> Self {
        Self(status, json!({ "code": code, "cause": message, "remedy": hint }))
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            _ if error.is_fatal() => StatusCode::CONFLICT,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, json!({ "code": error.code(), "cause": error.message(), "remedy": error.hint() }))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, Json(self.1)).into_response()
    }
}
