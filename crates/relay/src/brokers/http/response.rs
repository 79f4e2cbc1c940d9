//! Converts an HTTP response or a request error to the result of a delivery.

use std::time::Duration;

use jiff::Timestamp;
use outboxd_client::format_error_chain;
use outboxd_core::{Error, ErrorKind, FailureScope, RejectionScope, append_quotation};
use reqwest::header::{DATE, HeaderMap, HeaderName, RETRY_AFTER};
use reqwest::{Response, StatusCode};

use super::Settings;
use crate::brokers::config::{AUTHENTICATION_FAILED_CODE, TLS_SETTING_NAMES};
use crate::tls::DriverFailure;

/// The retry delay after a 429 or a 503 that has no `Retry-After`.
const DEFAULT_OVERLOAD_DELAY: Duration = Duration::from_secs(1);
/// The word by which an error from the TLS library or from the receiver is recognised as a certificate problem.
const CERTIFICATE_KEYWORD: &str = "certificate";

/// A request that did not end in a 2xx response.
pub struct RequestFailure {
    /// The error to report.
    pub error: Error,
    /// Whether reading the certificate files again could help.
    pub may_involve_certificate: bool,
}

/// Returns `Ok` for a 2xx `response`. Otherwise the error quotes the body, with `secrets_to_redact` removed.
pub async fn classify_response(mut response: Response, secrets_to_redact: &[String]) -> Result<(), RequestFailure> {
    let body = read_body_prefix(&mut response).await;
    classify_status(response.status(), response.headers(), &body, secrets_to_redact)
}

fn classify_status(
    status: StatusCode,
    headers: &HeaderMap,
    body: &[u8],
    secrets_to_redact: &[String],
) -> Result<(), RequestFailure> {
    const MAX_EXCERPT_CHARACTERS: usize = 200;
    if status.is_success() {
        return Ok(());
    }
    // Error pages often repeat the request.
    let mut text = String::from_utf8_lossy(body).into_owned();
    for secret in secrets_to_redact {
        text = text.replace(secret, "...");
    }
    let excerpt: String = text.trim().chars().take(MAX_EXCERPT_CHARACTERS).collect();
    let mut message = format!("the receiver answers {status}");
    if !excerpt.is_empty() {
        message = append_quotation(&message, &excerpt);
    }
    let retry_after = parse_retry_after(headers);
    let with_login_hint = || format!("{message} (check http.secret, http.headers, or the URL's user and password)");
    let create_undelivered_error = |message: String| Error::undelivered(message).with_retry_after(retry_after);
    let error = match status.as_u16() {
        401 | 407 => {
            Error::unavailable(with_login_hint()).with_code(AUTHENTICATION_FAILED_CODE).with_retry_after(retry_after)
        }
        403 => create_undelivered_error(with_login_hint()).with_code("request_forbidden"),
        429 | 503 => {
            let retry_after = retry_after.or(Some(DEFAULT_OVERLOAD_DELAY));
            Error::new(ErrorKind::Undelivered(FailureScope::Broker), message).with_retry_after(retry_after)
        }
        // A gateway cannot reach the receiver.
        502 | 504 => Error::unavailable(message).with_retry_after(retry_after),
        408 | 421 | 425 => create_undelivered_error(message),
        400..500 => Error::rejected(message, RejectionScope::Event),
        300..400 => create_undelivered_error(format!("{message} (redirects are not followed; give the final URL)"))
            .with_code("request_redirected"),
        _ => create_undelivered_error(message),
    };
    Err(RequestFailure { error, may_involve_certificate: excerpt.contains(CERTIFICATE_KEYWORD) })
}

/// Converts the `error` of a request that got no response.
pub fn classify_request_error(error: reqwest::Error, Settings { timeout, tls, .. }: &Settings) -> RequestFailure {
    // The URL's path may be a secret.
    let error = error.without_url();
    if error.is_timeout() {
        let message = format!("no answer within {} s (see http.timeout)", timeout.as_secs_f32());
        return RequestFailure { error: Error::timeout(message).with_source(error), may_involve_certificate: false };
    }
    let driver_message = format_error_chain(&error);
    let mentions_certificate = driver_message.contains(CERTIFICATE_KEYWORD);
    let failure = DriverFailure::parse(driver_message);
    let may_involve_certificate = mentions_certificate || (tls.is_some() && failure.may_involve_tls());
    let converted_error = match tls {
        Some(_) => failure.into_login_error(&TLS_SETTING_NAMES, true),
        None => failure.into_error_with_hint(None),
    };
    RequestFailure { error: converted_error.with_source(error), may_involve_certificate }
}

/// Reads the start of the body, so that the connection can be reused and an error can quote it.
async fn read_body_prefix(response: &mut Response) -> Vec<u8> {
    const MAX_BODY_BYTES: usize = 64 << 10;
    const BODY_READ_TIMEOUT: Duration = Duration::from_secs(1);
    let mut body = Vec::new();
    let read = async {
        while body.len() < MAX_BODY_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend_from_slice(&chunk);
        }
    };
    let _ = tokio::time::timeout(BODY_READ_TIMEOUT, read).await;
    body
}

/// Parses `Retry-After`. A date is relative to the `Date` header, so that clock skew has no effect.
fn parse_retry_after(headers: &HeaderMap) -> Option<Duration> {
    const MAX_RETRY_DELAY: Duration = Duration::from_secs(3600);
    let get_header = |name: HeaderName| headers.get(name)?.to_str().ok();
    let parse_date = |name| Some(jiff::fmt::rfc2822::parse(get_header(name)?).ok()?.timestamp());
    let delay = match get_header(RETRY_AFTER)? {
        seconds if !seconds.is_empty() && seconds.bytes().all(|byte| byte.is_ascii_digit()) => {
            seconds.parse().map_or(MAX_RETRY_DELAY, Duration::from_secs)
        }
        _ => {
            parse_date(RETRY_AFTER)?.duration_since(parse_date(DATE).unwrap_or_else(Timestamp::now)).try_into().ok()?
        }
    };
    Some(delay.min(MAX_RETRY_DELAY))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classify_failure(status: u16, body: &str) -> Error {
        let status = StatusCode::from_u16(status).unwrap();
        classify_status(status, &HeaderMap::new(), body.as_bytes(), &["hunter2".into()]).unwrap_err().error
    }

    #[test]
    fn status_determines_the_error_kind() {
        assert!(classify_status(StatusCode::NO_CONTENT, &HeaderMap::new(), b"", &[]).is_ok());
        let cases: [(&[u16], ErrorKind); 4] = [
            (&[401, 407, 502, 504], ErrorKind::Unavailable),
            (&[429, 503], ErrorKind::Undelivered(FailureScope::Broker)),
            (&[301, 307, 403, 408, 421, 425, 500], ErrorKind::Undelivered(FailureScope::Message)),
            (&[400, 404, 413, 422], ErrorKind::Rejected(RejectionScope::Event)),
        ];
        for (statuses, expected_kind) in cases {
            for status in statuses {
                assert_eq!(classify_failure(*status, "").kind(), expected_kind, "status {status}");
            }
        }
        assert_eq!(classify_failure(401, "").code(), "authentication_failed");
        assert_eq!(classify_failure(429, "").retry_after(), Some(Duration::from_secs(1)));
    }

    #[test]
    fn quoted_body_has_no_secret() {
        let expected_message = append_quotation("the receiver answers 400 Bad Request", "bad token ...");
        assert_eq!(classify_failure(400, "bad token hunter2\n").message(), expected_message);
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_and_at_most_an_hour() {
        let cases = [
            ("7", Some(7)),
            ("3601", Some(3600)),
            ("99999999999999999999999", Some(3600)),
            ("Sun, 06 Nov 1994 08:50:07 GMT", Some(30)),
            ("Sun, 06 Nov 1994 08:49:00 GMT", None),
            ("-1", None),
            ("", None),
        ];
        for (value, expected_seconds) in cases {
            let mut headers = HeaderMap::new();
            headers.insert(DATE, "Sun, 06 Nov 1994 08:49:37 GMT".parse().unwrap());
            headers.insert(RETRY_AFTER, value.parse().unwrap());
            assert_eq!(parse_retry_after(&headers), expected_seconds.map(Duration::from_secs), "{value:?}");
        }
    }
}
