//! Authorization of API requests. The token is sent in a header and never a cookie, so no other site can use it.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderName};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use serde::Serialize;
use subtle::ConstantTimeEq;

use super::Console;
use super::api::ApiError;

/// The access level of a request.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Access {
    /// `console_token` is not set, so no request can change anything or read payloads.
    ReadOnly,
    /// `console_token` is set, and the request has no token.
    Locked,
    /// The request has the correct token.
    Full,
}

/// Middleware that adds the request's [`Access`] as an extension. An unsafe HTTP method requires [`Access::Full`].
pub async fn authorize_request(
    State(console): State<Arc<Console>>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let access = check_access(&request, console.token.as_deref(), console.is_bound_to_loopback)?;
    request.extensions_mut().insert(access);
    Ok(next.run(request).await)
}

fn check_access(
    request: &Request,
    console_token: Option<&str>,
    is_bound_to_loopback: bool,
) -> Result<Access, ApiError> {
    let headers = request.headers();
    let forbid = |code: &str, message: &str, hint: &str| Err(ApiError::new(StatusCode::FORBIDDEN, code, message, hint));
    if get_header(headers, HeaderName::from_static("sec-fetch-site"))
        .is_some_and(|site| !["same-origin", "none"].contains(&site))
    {
        return forbid("cross_site_request", "the request comes from another site's page", "Open the console itself");
    }
    let bearer_token = get_header(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
    let bearer_token =
        bearer_token.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
    let access = match (console_token, bearer_token) {
        (None, _) => Access::ReadOnly,
        (Some(token), Some(bearer_token)) if token.as_bytes().ct_eq(bearer_token.as_bytes()).into() => Access::Full,
        (Some(_), None) if request.method().is_safe() => Access::Locked,
        (Some(_), _) => {
            let hint = "Send the console_token as Authorization: Bearer TOKEN";
            return Err(ApiError::new(
                StatusCode::UNAUTHORIZED,
                "invalid_token",
                "the token is missing or wrong",
                hint,
            ));
        }
    };
    if access == Access::ReadOnly && !request.method().is_safe() {
        return forbid(
            "console_read_only",
            "the console changes nothing, since no token is set",
            "Set console_token, or use `outboxd held`",
        );
    }
    // Prevents DNS rebinding: another site can resolve its own host name to loopback, which makes its pages
    // same-origin.
    if access != Access::Full && is_bound_to_loopback && !is_localhost_or_ip_address(get_header(headers, header::HOST))
    {
        return forbid(
            "host_not_allowed",
            "the console listens on loopback, and was reached by another name",
            "Use localhost, or the token",
        );
    }
    Ok(access)
}

/// Adds the content security policy and related headers to `response`.
pub async fn add_security_headers(mut response: Response) -> Response {
    const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                          base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
    let headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

fn get_header(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

fn is_localhost_or_ip_address(host: Option<&str>) -> bool {
    host.and_then(|host| host.parse::<Authority>().ok()).is_some_and(|authority| {
        let host = authority.host();
        host.eq_ignore_ascii_case("localhost") || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use axum::response::IntoResponse;

    use super::*;

    /// Checks a request to a console on loopback. The error is the response's status code.
    fn check_request(
        method: &str,
        host: &str,
        header: (&str, &str),
        console_token: Option<&str>,
    ) -> Result<Access, u16> {
        let request = axum::http::Request::builder().method(method).header("host", host).header(header.0, header.1);
        check_access(&request.body(Body::empty()).unwrap(), console_token, true)
            .map_err(|error| error.into_response().status().as_u16())
    }

    const SAME_ORIGIN: (&str, &str) = ("sec-fetch-site", "same-origin");
    const CORRECT_TOKEN: (&str, &str) = ("authorization", "bearer secret");

    #[test]
    fn post_requires_the_token() {
        let cases = [
            ("GET", SAME_ORIGIN, None, Ok(Access::ReadOnly)),
            ("POST", CORRECT_TOKEN, None, Err(403)),
            ("GET", SAME_ORIGIN, Some("secret"), Ok(Access::Locked)),
            ("POST", SAME_ORIGIN, Some("secret"), Err(401)),
            ("GET", ("authorization", "Bearer other"), Some("secret"), Err(401)),
            ("POST", CORRECT_TOKEN, Some("secret"), Ok(Access::Full)),
            ("GET", ("sec-fetch-site", "cross-site"), None, Err(403)),
        ];
        for (method, header, console_token, expected) in cases {
            assert_eq!(check_request(method, "localhost:9464", header, console_token), expected, "{method} {header:?}");
        }
    }

    #[test]
    fn other_host_name_requires_the_token() {
        assert_eq!(check_request("GET", "[::1]:9464", SAME_ORIGIN, None), Ok(Access::ReadOnly));
        assert_eq!(check_request("GET", "localhost.example", SAME_ORIGIN, None), Err(403));
        assert_eq!(check_request("GET", "localhost.example", CORRECT_TOKEN, Some("secret")), Ok(Access::Full));
    }
}
