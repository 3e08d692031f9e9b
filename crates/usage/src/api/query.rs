//! What a request asks for.

use http::header::ACCEPT;
use http::{HeaderMap, StatusCode, Uri};

use super::Refusal;
use crate::{GROUP, VERSION};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Resource {
    Nodes,
    Pods,
}

impl Resource {
    pub(super) const ALL: [Self; 2] = [Self::Nodes, Self::Pods];

    pub(super) fn plural(self) -> &'static str {
        ["nodes", "pods"][self as usize]
    }

    pub(super) fn kind(self) -> &'static str {
        ["NodeMetrics", "PodMetrics"][self as usize]
    }
}

/// What each row of a table carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rows {
    Bare,
    Metadata,
    Objects,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Query {
    pub(super) resource: Resource,
    pub(super) namespace: Option<String>,
    pub(super) name: Option<String>,
    /// Selectors, for kube-apiserver to judge.
    pub(super) labels: String,
    pub(super) fields: String,
    pub(super) table: Option<Rows>,
}

impl Query {
    pub(super) fn parse(uri: &Uri, headers: &HeaderMap) -> Result<Self, Refusal> {
        let unknown = || (StatusCode::NOT_FOUND, "the server could not find the requested resource".to_owned());
        let segments: Vec<&str> = uri.path().trim_matches('/').split('/').collect();
        let (resource, namespace, rest) = match segments[..] {
            ["apis", GROUP, VERSION, "nodes", ref rest @ ..] => (Resource::Nodes, None, rest),
            ["apis", GROUP, VERSION, "pods"] => (Resource::Pods, None, &[][..]),
            ["apis", GROUP, VERSION, "namespaces", namespace, "pods", ref rest @ ..] => {
                (Resource::Pods, Some(namespace), rest)
            }
            _ => return Err(unknown()),
        };
        if rest.len() > 1 || !namespace.iter().chain(rest).all(|name| is_name(name)) {
            return Err(unknown());
        }
        // kube-apiserver, which has authorized this request, also reads only the first of each.
        let parameter = |wanted: &str| {
            let mut all = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
            all.find(|(name, _)| name == wanted).map(|(_, value)| value.into_owned()).unwrap_or_default()
        };
        if !matches!(parameter("watch").to_ascii_lowercase().as_str(), "" | "false" | "0") {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "metrics cannot be watched; ask again instead".into()));
        }
        let name = rest.first().map(|name| (*name).to_owned());
        let (labels, fields) = match &name {
            Some(name) => (String::new(), format!("metadata.name={name}")),
            None => (parameter("labelSelector"), parameter("fieldSelector")),
        };
        // Any other field would tell of pods themselves.
        for term in fields.split(',').filter(|term| !term.is_empty()) {
            let field = term.split(['=', '!']).next().unwrap_or_default();
            if field != "metadata.name" && (field, resource) != ("metadata.namespace", Resource::Pods) {
                let known = "select by metadata.name, or pods by metadata.namespace";
                return Err((StatusCode::BAD_REQUEST, format!("{field:?} is not a known field selector; {known}")));
            }
        }
        let table = wants_table(headers).then(|| match parameter("includeObject").as_str() {
            "None" => Rows::Bare,
            "Object" => Rows::Objects,
            _ => Rows::Metadata,
        });
        Ok(Self { resource, namespace: namespace.map(Into::into), name, labels, fields, table })
    }

    /// The one name that this is about. A role for that name covers a list that selects it.
    pub(super) fn only_name(&self) -> &str {
        let named = self.fields.split(',').filter_map(|term| term.strip_prefix("metadata.name="));
        named.map(|name| name.strip_prefix('=').unwrap_or(name)).find(|name| is_name(name)).unwrap_or_default()
    }
}

/// So it is safe in a path and in a selector.
fn is_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
}

fn wants_table(headers: &HeaderMap) -> bool {
    let offers = headers.get_all(ACCEPT).iter().filter_map(|value| value.to_str().ok()).flat_map(|all| all.split(','));
    let mut known = offers.filter_map(|offer| {
        let has = |wanted: &str| offer.split(';').any(|part| part.trim() == wanted);
        let is_table = has("as=Table") && has("v=v1");
        (has("application/json") && (is_table || !offer.contains("as="))).then_some(is_table)
    });
    known.next() == Some(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(rest: &str, accept: &str) -> Result<Query, u16> {
        let uri = format!("/apis/metrics.k8s.io/v1beta1/{rest}").parse().unwrap();
        let headers = HeaderMap::from_iter([(ACCEPT, accept.parse().unwrap())]);
        Query::parse(&uri, &headers).map_err(|(code, _)| code.as_u16())
    }

    #[test]
    fn names_and_selectors_are_read() {
        let one = parse("namespaces/shop/pods/web-1?labelSelector=ignored", "*/*").unwrap();
        assert_eq!((one.namespace.as_deref(), one.only_name(), &*one.labels), (Some("shop"), "web-1", ""));
        let list = parse("pods?labelSelector=app+in+(a%2Cb)&fieldSelector=metadata.name!%3Dx", "*/*").unwrap();
        assert_eq!((&*list.labels, &*list.fields, list.only_name()), ("app in (a,b)", "metadata.name!=x", ""));
        assert_eq!(parse("nodes?fieldSelector=metadata.name==a", "*/*").unwrap().only_name(), "a");
    }

    #[test]
    fn nothing_but_metrics_can_be_asked_for() {
        for (rest, code) in [
            ("nodes/a/proxy", 404),
            ("pods/web", 404),
            ("namespaces/../pods", 404),
            ("namespaces/a%2Fb/pods", 404),
            ("nodes/a,b=c", 404),
            ("pods?fieldSelector=metadata.name=a,status.podIP=192.0.2.1", 400),
            ("nodes?fieldSelector=metadata.namespace=a", 400),
            ("nodes?watch=true", 405),
        ] {
            assert_eq!(parse(rest, "*/*"), Err(code), "{rest}");
        }
    }

    #[test]
    fn the_first_format_that_is_known_wins() {
        let table = "application/json;as=Table;v=v1;g=meta.k8s.io";
        let rows = |accept: &str| parse("nodes?includeObject=Object", accept).unwrap().table;
        assert_eq!(rows(&format!("application/vnd.kubernetes.protobuf, {table}")), Some(Rows::Objects));
        assert_eq!(rows(&format!("application/json,{table}")), None);
        assert_eq!(rows("application/vnd.kubernetes.protobuf, */*"), None);
    }
}
