//! Translates llama.cpp's GBNF into Lark.
//!
//! A rule that leads to no recursion becomes a terminal, which llguidance matches as one regular expression.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

use super::rules::{Rules, literal, regex};
use crate::Result;
use crate::error::{ensure, error};

/// Bounds llguidance's recursion through a chain of rules.
const MAX_RULES: usize = 4096;

enum Token {
    Name(String),
    /// `::=`.
    Defines,
    /// Anything else, as Lark spells it.
    Lark(String),
}

/// Adds the grammar's rules, and returns the name of its root.
pub fn rule(rules: &mut Rules, source: &str) -> Result<String> {
    let tokens = tokenize(source)?;
    let mut heads =
        Vec::from_iter((1..tokens.len()).filter(|&at| matches!(tokens[at], Token::Defines)).map(|at| at - 1));
    ensure!(
        heads.first() == Some(&0),
        InvalidInput,
        "it must be GBNF, which starts with a rule such as root ::= \"a\""
    );
    ensure!(heads.len() <= MAX_RULES, InvalidInput, "it has more than the limit of {MAX_RULES} rules");
    heads.push(tokens.len());
    let mut numbers = HashMap::new();
    let mut bodies = Vec::new();
    for bounds in heads.windows(2) {
        let [Token::Name(name), Token::Defines, body @ ..] = &tokens[bounds[0]..bounds[1]] else {
            return Err(error!(InvalidInput, "a name must stand before each ::="));
        };
        numbers.insert(name.as_str(), bodies.len());
        bodies.push(body);
    }
    let number =
        |name: &str| numbers.get(name).copied().ok_or_else(|| error!(InvalidInput, "it has no rule {name:.100}"));
    let references = |body: &&[Token]| {
        let names = body.iter().filter_map(|token| if let Token::Name(name) = token { Some(name) } else { None });
        names.map(|name| number(name)).collect()
    };
    let references: Vec<Vec<usize>> = bodies.iter().map(references).collect::<Result<_>>()?;
    let name = |is_terminal| rules.new_name(if is_terminal { "GBNF" } else { "gbnf" });
    let names: Vec<String> = free_of_recursion(&references).into_iter().map(name).collect();

    for (name, body) in names.iter().zip(bodies) {
        let mut lark = String::new();
        for token in body {
            let text = match token {
                Token::Name(name) => &names[number(name)?],
                Token::Lark(text) => text,
                Token::Defines => unreachable!("each one starts a rule"),
            };
            if text == "|" || text == ")" {
                fill_empty_option(&mut lark);
            }
            lark.extend([" ", text]);
        }
        fill_empty_option(&mut lark);
        rules.add(name, &lark)?;
    }
    Ok(names[number("root")?].clone())
}

fn fill_empty_option(lark: &mut String) {
    if lark.is_empty() || lark.ends_with(['|', '(']) {
        *lark += " \"\"";
    }
}

/// Peels off the rules that refer only to rules that were peeled off before.
fn free_of_recursion(references: &[Vec<usize>]) -> Vec<bool> {
    let mut users = vec![Vec::new(); references.len()];
    for (user, used) in references.iter().enumerate() {
        used.iter().for_each(|&rule| users[rule].push(user));
    }
    let mut unsettled: Vec<usize> = references.iter().map(Vec::len).collect();
    let mut settled: Vec<usize> = (0..references.len()).filter(|&rule| unsettled[rule] == 0).collect();
    while let Some(rule) = settled.pop() {
        for &user in &users[rule] {
            unsettled[user] -= 1;
            settled.extend((unsettled[user] == 0).then_some(user));
        }
    }
    unsettled.into_iter().map(|count| count == 0).collect()
}

fn tokenize(source: &str) -> Result<Vec<Token>> {
    let is_name = |character: &char| character.is_ascii_alphanumeric() || "-_".contains(*character);
    let mut rest = source.chars().peekable();
    let mut tokens = Vec::new();
    while let Some(character) = rest.next() {
        tokens.push(match character {
            _ if character.is_whitespace() => continue,
            '#' => {
                rest.find(|&character| character == '\n');
                continue;
            }
            _ if is_name(&character) => {
                Token::Name([character].into_iter().chain(std::iter::from_fn(|| rest.next_if(is_name))).collect())
            }
            ':' if rest.by_ref().take(2).eq([':', '=']) => Token::Defines,
            '"' => {
                let mut text = String::new();
                while rest.next_if_eq(&'"').is_none() {
                    text.push(unescape(&mut rest)?);
                }
                Token::Lark(literal(&text))
            }
            '[' | '.' => {
                let class = if character == '.' { "(?s:.)".into() } else { class(&mut rest)? };
                // A run of a class is matched far faster as one terminal.
                let repeat = rest.next_if(|next| "*+".contains(*next)).map(String::from).unwrap_or_default();
                Token::Lark(regex(&(class + &repeat)))
            }
            '{' => {
                let counts = rest.by_ref().take_while(|&character| character != '}');
                let counts: String = counts.filter(|character| !character.is_whitespace()).collect();
                let is_valid = counts.chars().all(|character| character.is_ascii_digit() || character == ',');
                ensure!(is_valid, InvalidInput, "braces must hold a count, or two with a comma between them");
                Token::Lark(format!("{{{counts}}}"))
            }
            '(' | ')' | '|' | '*' | '+' | '?' => Token::Lark(character.into()),
            '<' | '!' => {
                return Err(error!(InvalidInput, "tokens such as <think> are not supported; put them in quotes"));
            }
            _ => return Err(error!(InvalidInput, "it must be GBNF, which has no {character:?} outside of quotes")),
        });
    }
    Ok(tokens)
}

/// The regular expression for what follows a `[`.
fn class(rest: &mut Peekable<Chars>) -> Result<String> {
    let mut class = String::from(if rest.next_if_eq(&'^').is_some() { "[^" } else { "[" });
    while rest.next_if_eq(&']').is_none() {
        class += &format!("\\x{{{:x}}}", u32::from(unescape(rest)?));
        if rest.clone().nth(1) != Some(']') && rest.next_if_eq(&'-').is_some() {
            class += &format!("-\\x{{{:x}}}", u32::from(unescape(rest)?));
        }
    }
    Ok(class + "]")
}

fn unescape(rest: &mut Peekable<Chars>) -> Result<char> {
    let mut next = || rest.next().ok_or_else(|| error!(InvalidInput, "it ends within quotes or brackets"));
    let character = next()?;
    if character != '\\' {
        return Ok(character);
    }
    let digits = match next()? {
        'n' => return Ok('\n'),
        'r' => return Ok('\r'),
        't' => return Ok('\t'),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        mark if mark.is_ascii_punctuation() => return Ok(mark),
        other => return Err(error!(InvalidInput, "it has the unknown escape \\{other}")),
    };
    let digits: String = (0..digits).map(|_| next()).collect::<Result<_>>()?;
    let character = u32::from_str_radix(&digits, 16).ok().and_then(char::from_u32);
    character.ok_or_else(|| error!(InvalidInput, "{digits} is not the code of a character"))
}
