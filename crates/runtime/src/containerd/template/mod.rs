//! Fills in a template as k3s would. No message quotes a value, since some are passwords.

pub mod fields;
mod syntax;

use serde_json::Value;

use self::syntax::{Control, Expression, Node, Nodes};

const MAX_STEPS: usize = 200_000;
const MAX_BYTES: usize = 4 << 20;
/// Of all values on the way. Each use of one is a copy, and a variable keeps its copy.
const MAX_COPIED: usize = 64 << 20;

/// A line of the template, and what is wrong there.
pub type Fault = (usize, String);

#[derive(Debug, Default)]
pub struct Rendered {
    pub text: String,
    /// It asked for our own configuration, which is not in the text.
    pub includes_base: bool,
    /// Places in the text, each with the line of the template that it came from.
    origins: Vec<(usize, usize)>,
}

impl Rendered {
    pub fn verbatim(text: &str) -> Self {
        Self { text: text.to_owned(), ..Self::default() }
    }

    pub fn line_at(&self, offset: usize) -> usize {
        let (start, line) = self.origins.iter().rfind(|(start, _)| *start <= offset).copied().unwrap_or((0, 1));
        line + self.text.bytes().take(offset).skip(start).filter(|&byte| byte == b'\n').count()
    }
}

pub fn render(template: &str, fields: &Value) -> Result<Rendered, Fault> {
    let variables = vec![("$".to_owned(), fields.clone())];
    let mut run = Run { output: Rendered::default(), variables, steps: 0, copied: 0 };
    run.all(&syntax::parse(template)?, fields)?;
    Ok(run.output)
}

struct Run {
    output: Rendered,
    variables: Vec<(String, Value)>,
    steps: usize,
    copied: usize,
}

impl Run {
    fn all(&mut self, nodes: &Nodes, dot: &Value) -> Result<(), Fault> {
        let outer = self.variables.len();
        for (line, node) in nodes {
            self.steps += 1;
            if self.steps > MAX_STEPS || self.output.text.len() > MAX_BYTES {
                return Err((*line, format!("the template takes over {MAX_STEPS} steps, or makes over 4 MiB")));
            }
            self.output.origins.push((self.output.text.len(), *line));
            self.one(*line, node, dot)?;
        }
        self.variables.truncate(outer);
        Ok(())
    }

    fn one(&mut self, line: usize, node: &Node, dot: &Value) -> Result<(), Fault> {
        let at_line = |reason| (line, reason);
        match node {
            Node::Text(text) => self.output.text.push_str(text),
            Node::Base => {
                self.output.includes_base = true;
                self.output.text.push('\n');
            }
            Node::Print(expression) => {
                let text = self.evaluate(expression, dot).and_then(|value| plain(&value)).map_err(at_line)?;
                let is_syntax = |c: char| c.is_control() || c == '"' || c == '\\';
                if matches!(expression, Expression::Field(..)) && text.contains(is_syntax) {
                    let fix = "this value would break out of its quotes; write {{ printf \"%q\" VALUE }} without them";
                    return Err((line, fix.into()));
                }
                self.output.text.push_str(&text);
            }
            Node::Declare(name, expression) => {
                let value = self.evaluate(expression, dot).map_err(at_line)?;
                self.variables.push((name.clone(), value));
            }
            Node::Block { control, variables, subject, body, otherwise } => {
                let subject = self.evaluate(subject, dot).map_err(at_line)?;
                let rounds: Vec<(Value, Value)> = match (control, subject) {
                    (_, subject) if !is_true(&subject) => return self.all(otherwise, dot),
                    (Control::If | Control::With, subject) => vec![(Value::Null, subject)],
                    (_, Value::Object(map)) => map.into_iter().map(|(key, item)| (key.into(), item)).collect(),
                    (_, Value::Array(list)) => (0..).map(|place: u64| place.into()).zip(list).collect(),
                    _ => return Err((line, "range needs a list or a map".into())),
                };
                for (key, item) in rounds {
                    let outer = self.variables.len();
                    self.variables.extend(variables.iter().rev().cloned().zip([item.clone(), key]));
                    self.all(body, if *control == Control::If { dot } else { &item })?;
                    self.variables.truncate(outer);
                }
            }
        }
        Ok(())
    }

    fn evaluate(&mut self, expression: &Expression, dot: &Value) -> Result<Value, String> {
        let value = self.value_of(expression, dot)?;
        self.copied += weight(&value);
        if self.copied > MAX_COPIED { Err("the template handles over 64 MiB of values".into()) } else { Ok(value) }
    }

    fn value_of(&mut self, expression: &Expression, dot: &Value) -> Result<Value, String> {
        match expression {
            Expression::Literal(value) => Ok(value.clone()),
            Expression::Field(variable, path) => {
                let declared = || self.variables.iter().rfind(|(name, _)| name == variable).map(|(_, value)| value);
                let start =
                    if variable.is_empty() { dot } else { declared().ok_or("this variable is not declared")? };
                path.iter().try_fold(start, |value, name| value.get(name)).cloned().ok_or_else(|| {
                    format!("Coracle has no {variable}.{} to give here; write the value itself", path.join("."))
                })
            }
            // These stop at the first argument that decides, so it can guard the next.
            Expression::Call(name, arguments) if name == "and" || name == "or" => {
                let mut last = Value::Null;
                for argument in arguments {
                    last = self.evaluate(argument, dot)?;
                    if is_true(&last) == (name == "or") {
                        break;
                    }
                }
                Ok(last)
            }
            Expression::Call(name, arguments) => {
                call(name, &arguments.iter().map(|it| self.evaluate(it, dot)).collect::<Result<Vec<_>, _>>()?)
            }
        }
    }
}

fn call(name: &str, arguments: &[Value]) -> Result<Value, String> {
    let value: Value = match (name, arguments) {
        ("not", [value]) => (!is_true(value)).into(),
        ("eq", [value, others @ ..]) => others.contains(value).into(),
        ("ne", [a, b]) => (a != b).into(),
        ("deschemify", [value]) => value.clone(),
        ("toJson", [value]) => value.to_string().into(),
        ("filepathjoin", parts) => parts.iter().map(plain).collect::<Result<Vec<_>, _>>()?.join("/").into(),
        ("printf", [Value::String(format), values @ ..]) => printf(format, values)?.into(),
        _ => {
            let known = "and, or, not, eq, ne, printf, toJson, filepathjoin and deschemify";
            return Err(format!("Coracle has no such function with these arguments; it has {known}"));
        }
    };
    if value.as_str().is_some_and(|text| text.len() > MAX_BYTES) {
        return Err("this value is over 4 MiB".into());
    }
    Ok(value)
}

fn printf(format: &str, values: &[Value]) -> Result<String, String> {
    const USAGE: &str = "printf takes %q, %s, %d, %t and %v, and one value for each";
    let (mut text, mut values, mut format) = (String::new(), values.iter(), format.chars());
    while let Some(c) = format.next() {
        match (c == '%').then(|| format.next()) {
            None | Some(Some('%')) => text.push(c),
            Some(Some('q')) => text += &Value::from(plain(values.next().ok_or(USAGE)?)?).to_string(),
            Some(Some('s' | 'd' | 't' | 'v')) => text += &plain(values.next().ok_or(USAGE)?)?,
            Some(_) => return Err(USAGE.into()),
        }
    }
    if values.next().is_some() { Err(USAGE.into()) } else { Ok(text) }
}

fn plain(value: &Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Bool(_) | Value::Number(_) => Ok(value.to_string()),
        _ => Err("only a text, a number, true or false can be written out".into()),
    }
}

/// About the bytes that it takes in memory.
fn weight(value: &Value) -> usize {
    let content = match value {
        Value::String(text) => text.len(),
        Value::Array(list) => list.iter().map(weight).sum(),
        Value::Object(map) => map.iter().map(|(key, item)| key.len() + weight(item)).sum(),
        _ => 0,
    };
    size_of::<Value>() + content
}

fn is_true(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(value) => *value,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(list) => !list.is_empty(),
        Value::Object(map) => !map.is_empty(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn fields() -> Value {
        json!({"On": true, "None": null, "Word": "w", "Secret": "s\"3", "List": ["x", "y"], "Map": {"k": {"V": 1}}})
    }

    #[test]
    fn actions_mean_what_they_do_in_go() {
        for (template, expected) in [
            ("a \n{{- /* }} \n */ -}}\n b", "ab"),
            ("{{ .Word }}{{$.On}}{{ `}}` }}", "wtrue}}"),
            ("{{if .None}}1{{else if eq .Word \"v\" \"w\"}}2{{else}}3{{end}}", "2"),
            ("{{ with .Map.k }}{{ .V }}{{ $.Word }}{{ end }}{{ with .None }}a{{ else }}{{ .Word }}{{ end }}", "1ww"),
            ("{{range $i, $e := .List}}{{if $i}}, {{end}}{{$e}}{{end}}", "x, y"),
            ("{{range $k, $v := .Map}}{{$k}}={{$v.V}}{{end}}{{range .List}}{{.}}{{end}}", "k=1xy"),
            ("{{ if or (and .None .None.Deeper) (not .On) }}a{{ else }}b{{ end }}", "b"),
            ("{{ $s := .Secret }}{{ deschemify $s | printf \"%q\" }}", r#""s\"3""#),
        ] {
            assert_eq!(render(template, &fields()).unwrap().text, expected, "{template}");
        }
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_with_its_line() {
        let deep = "{{ if .On }}".repeat(40);
        let endless = "{{ range $.List }}".repeat(30) + &"{{ end }}".repeat(30);
        let doubled = "{{ $a := .Word }}".to_owned() + &"{{ $a := printf `%s%s` $a $a }}".repeat(21);
        let hoarding = doubled + &"{{ $b := $a }}".repeat(40);
        for action in [
            "{{ .Unknown }}",
            "\"{{ .Secret }}\"",
            "{{ .Map }}",
            "{{ env \"A\" }}",
            "{{ template \"other\" . }}",
            "{{ if .On }}",
            "{{ end }}",
            "{{ (.On }}",
            "{{ .On",
            &deep,
            &endless,
            &hoarding,
        ] {
            let (line, reason) = render(&format!("{{{{/* a\n*/ -}}}}\n{action}\n"), &fields()).unwrap_err();
            assert!(line == 3 && !reason.contains("s\"3"), "{action}: {line}: {reason}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::proptest_config())]

        #[test]
        fn any_text_is_refused_or_keeps_its_lines(
            start in r#"(\{\{-? ?(if|else|end|range|template|/\*|\*/|"base"|\.List|\.|\$a|:=|not|[ \n(),|`é]){0,5} ?-?\}\}|\n|é|\{\{){0,5}"#
        ) {
            if let Ok(rendered) = render(&format!("{start}Z"), &fields()) {
                prop_assert_eq!(rendered.line_at(rendered.text.len() - 1), 1 + start.matches('\n').count());
            }
        }
    }
}
