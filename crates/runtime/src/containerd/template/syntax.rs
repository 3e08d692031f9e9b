//! Reads the part of Go's template language that k3s's own templates use.

use serde_json::Value;

use super::Fault;

const MAX_DEPTH: usize = 32;
const MAX_WORDS: usize = 128;

#[derive(Clone, Debug)]
pub enum Expression {
    Literal(Value),
    /// A variable, or nothing for the dot, and then its fields.
    Field(String, Vec<String>),
    Call(String, Vec<Expression>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    If,
    With,
    Range,
}

#[derive(Debug)]
pub enum Node {
    Text(String),
    Print(Expression),
    Declare(String, Expression),
    Base,
    Block { control: Control, variables: Vec<String>, subject: Expression, body: Nodes, otherwise: Nodes },
}

/// Each with its line.
pub type Nodes = Vec<(usize, Node)>;

#[derive(Clone, Debug, PartialEq)]
enum Word {
    Bare(String),
    Quoted(String),
}

impl Word {
    fn bare(&self) -> &str {
        if let Self::Bare(text) = self { text } else { "" }
    }
}

enum Piece {
    Text(String),
    Action(Vec<Word>),
}

/// The `else` or `end` at which a run of nodes stopped.
type Stop = Option<(usize, Vec<Word>)>;
type Pieces = std::vec::IntoIter<(usize, Piece)>;

pub fn parse(template: &str) -> Result<Nodes, Fault> {
    match nodes(&mut split(template)?.into_iter(), 0)? {
        (nodes, None) => Ok(nodes),
        (_, Some((line, _))) => Err((line, "no if, with or range is open here".into())),
    }
}

fn split(template: &str) -> Result<Vec<(usize, Piece)>, Fault> {
    let lines_in = |text: &str| text.matches('\n').count();
    let (mut pieces, mut rest, mut line) = (Vec::new(), template, 1);
    while let Some((before, opened)) = rest.split_once("{{") {
        let trimming = opened.strip_prefix('-');
        pieces.push((line, Piece::Text(if trimming.is_some() { before.trim_end() } else { before }.to_owned())));
        line += lines_in(before);
        let (words, after) = action(trimming.unwrap_or(opened)).map_err(|reason| (line, reason.to_owned()))?;
        if !words.is_empty() {
            pieces.push((line, Piece::Action(words)));
        }
        line += lines_in(&opened[..opened.len() - after.len()]);
        rest = after;
    }
    pieces.push((line, Piece::Text(rest.to_owned())));
    Ok(pieces)
}

/// Its words, and the text after it.
fn action(mut rest: &str) -> Result<(Vec<Word>, &str), &'static str> {
    const UNCLOSED: &str = "this action, or a quote or comment in it, is not closed";
    let mut words = Vec::new();
    while words.len() <= MAX_WORDS {
        rest = rest.trim_start();
        if let Some(after) = rest.strip_prefix("-}}").map(str::trim_start).or(rest.strip_prefix("}}")) {
            return Ok((words, after));
        } else if let Some(comment) = rest.strip_prefix("/*") {
            rest = comment.split_once("*/").ok_or(UNCLOSED)?.1;
        } else if let Some(raw) = rest.strip_prefix('`') {
            let (text, after) = raw.split_once('`').ok_or(UNCLOSED)?;
            words.push(Word::Quoted(text.to_owned()));
            rest = after;
        } else if rest.starts_with('"') {
            let mut texts = serde_json::Deserializer::from_str(rest).into_iter::<String>();
            words.push(Word::Quoted(texts.next().and_then(Result::ok).ok_or(UNCLOSED)?));
            rest = &rest[texts.byte_offset()..];
        } else {
            let sign = [":=", "(", ")", "|", ","].into_iter().find(|sign| rest.starts_with(sign));
            let name = || rest.find(|c: char| !c.is_ascii_alphanumeric() && !"._$".contains(c));
            let length = sign.map(str::len).or_else(name).ok_or(UNCLOSED)?;
            if length == 0 {
                return Err("this action holds a sign that Coracle does not read, or is not closed");
            }
            words.push(Word::Bare(rest[..length].to_owned()));
            rest = &rest[length..];
        }
    }
    Err("this action has over 128 words")
}

fn nodes(pieces: &mut Pieces, depth: usize) -> Result<(Nodes, Stop), Fault> {
    let mut found = Vec::new();
    while let Some((line, piece)) = pieces.next() {
        let words = match piece {
            Piece::Text(text) => {
                found.push((line, Node::Text(text)));
                continue;
            }
            Piece::Action(words) => words,
        };
        let read = |words: &[Word]| pipeline(words).map_err(|reason| (line, reason.to_owned()));
        let node = match words.iter().map(Word::bare).collect::<Vec<_>>()[..] {
            ["end"] | ["else", ..] => return Ok((found, Some((line, words.clone())))),
            ["if" | "with" | "range", ..] => block(line, &words, pieces, depth + 1)?,
            ["template", _, "." | "$"] if words[1] == Word::Quoted("base".into()) => Node::Base,
            ["template" | "define" | "block" | "break" | "continue", ..] => {
                let known = "of such actions Coracle has only if, with, range and {{ template \"base\" . }}";
                return Err((line, known.into()));
            }
            [name, ":=", ..] if name.starts_with('$') => Node::Declare(name.to_owned(), read(&words[2..])?),
            _ => Node::Print(read(&words)?),
        };
        found.push((line, node));
    }
    Ok((found, None))
}

fn block(line: usize, words: &[Word], pieces: &mut Pieces, depth: usize) -> Result<Node, Fault> {
    if depth > MAX_DEPTH {
        return Err((line, format!("blocks are nested deeper than {MAX_DEPTH}")));
    }
    let names: Vec<_> = words.iter().map(Word::bare).collect();
    let control = match names.first() {
        Some(&"if") => Control::If,
        Some(&"with") => Control::With,
        Some(&"range") => Control::Range,
        _ => return Err((line, "only if or with may follow else".into())),
    };
    let (variables, start) = match names[1..] {
        [key, ",", value, ":=", ..] if control == Control::Range => (vec![key.to_owned(), value.to_owned()], 5),
        [value, ":=", ..] => (vec![value.to_owned()], 3),
        _ => (Vec::new(), 1),
    };
    let subject = pipeline(&words[start..]).map_err(|reason| (line, reason.to_owned()))?;
    let unended = || (line, "this block has no {{ end }} of its own".to_owned());
    let (body, stop) = nodes(pieces, depth)?;
    let (stop_line, stop) = stop.ok_or_else(unended)?;
    let otherwise = match &stop[..] {
        [only] if only.bare() == "end" => Vec::new(),
        [_] => match nodes(pieces, depth)? {
            (otherwise, Some((_, end))) if end[0].bare() == "end" => otherwise,
            _ => return Err(unended()),
        },
        _ => vec![(stop_line, block(stop_line, &stop[1..], pieces, depth + 1)?)],
    };
    Ok(Node::Block { control, variables, subject, body, otherwise })
}

const MALFORMED: &str = "this action is malformed";

fn pipeline(mut words: &[Word]) -> Result<Expression, &'static str> {
    let expression = commands(&mut words)?;
    if words.is_empty() { Ok(expression) } else { Err(MALFORMED) }
}

/// Takes words up to the end or a closing bracket. What is piped into a function is its last argument.
fn commands(words: &mut &[Word]) -> Result<Expression, &'static str> {
    let mut piped = None;
    loop {
        let is_function = |name: &&str| name.starts_with(char::is_alphabetic) && !["true", "false"].contains(name);
        let function = words.first().map(Word::bare).filter(is_function).map(str::to_owned);
        *words = &words[usize::from(function.is_some())..];
        let mut arguments = Vec::new();
        while words.first().is_some_and(|word| !["|", ")"].contains(&word.bare())) {
            arguments.push(operand(words)?);
        }
        arguments.extend(piped.take());
        let value = match function {
            Some(name) => Expression::Call(name, arguments),
            None => arguments.pop().filter(|_| arguments.is_empty()).ok_or(MALFORMED)?,
        };
        if words.first().is_none_or(|word| word.bare() != "|") {
            return Ok(value);
        }
        *words = &words[1..];
        piped = Some(value);
    }
}

fn operand(words: &mut &[Word]) -> Result<Expression, &'static str> {
    match words.split_off_first().ok_or(MALFORMED)? {
        Word::Quoted(text) => Ok(Expression::Literal(text.as_str().into())),
        Word::Bare(sign) if sign == "(" => {
            let inner = commands(words)?;
            words.split_off_first().map(|_| inner).ok_or(MALFORMED)
        }
        Word::Bare(path) if path.starts_with(['.', '$']) => {
            let (variable, fields) = path.split_once('.').unwrap_or((path, ""));
            Ok(Expression::Field(variable.to_owned(), fields.split_terminator('.').map(str::to_owned).collect()))
        }
        Word::Bare(other) => serde_json::from_str(other).map(Expression::Literal).map_err(|_| MALFORMED),
    }
}
