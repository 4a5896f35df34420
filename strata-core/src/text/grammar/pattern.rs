//! A schema's `pattern`, which is JavaScript's, as patterns without look-arounds, which llguidance lacks.

use std::sync::LazyLock;

use llguidance::derivre::RegexBuilder;
use llguidance::regex_to_lark;
use regex_automata::meta::Regex;

/// A longer negative look-ahead is not spelled out, as that takes the square of its length.
const MAX_EXCLUDED_ATOMS: usize = 32;
/// A longer pattern stays as it is, so that nothing compiles it before the limits on grammars have been checked.
const MAX_BYTES: usize = 4096;

/// A class in brackets, a backslash with its character, or one character.
static ATOM: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?s)\[(\\.|[^\]])*\]?|\\?.").expect("it is valid"));

/// Patterns that a string must all match, and whether together they demand all that `pattern` does.
pub fn enforceable(pattern: &str) -> (Vec<String>, bool) {
    if pattern.len() > MAX_BYTES {
        return (vec![pattern.into()], true);
    }
    let atoms = Vec::from_iter(ATOM.find_iter(pattern).map(|found| &pattern[found.range()]));
    let is_anchored = atoms.first() == Some(&"^") && closing(&atoms, "|").is_none();
    let mut patterns = vec![String::new()];
    let mut is_complete = true;
    let mut rest = &atoms[..];
    while let Some((atom, after)) = rest.split_first() {
        let (["(", "?", kind @ ("=" | "!"), inner @ ..] | ["(", "?", kind @ "<", "=" | "!", inner @ ..]) = rest else {
            patterns[0] += atom;
            rest = after;
            continue;
        };
        let Some(end) = closing(inner, ")") else { return (Vec::new(), false) };
        rest = &inner[end + 1..];
        let is_repeated = matches!(rest, ["*" | "+" | "?" | "{", ..]);
        // At the start of the string, a look-ahead is one more pattern.
        let condition = match *kind {
            _ if !is_anchored || patterns[0] != "^" || is_repeated => None,
            "=" => Some(format!("^(?:{})", inner[..end].concat())),
            "!" => complement(&inner[..end]),
            _ => None,
        };
        is_complete &= condition.is_some();
        patterns.extend(condition);
        patterns[0] += if is_repeated { "(?:)" } else { "" };
    }
    let count = patterns.len();
    patterns.retain(|pattern| RegexBuilder::new().mk_regex_for_serach(&regex_to_lark(pattern, "dw")).is_ok());
    let is_complete = is_complete && patterns.len() == count;
    (patterns, is_complete)
}

/// The first `mark` outside all groups.
fn closing(atoms: &[&str], mark: &str) -> Option<usize> {
    let mut depth = 0;
    atoms.iter().position(|&atom| {
        let is_found = depth == 0 && atom == mark;
        depth += i32::from(atom == "(") - i32::from(atom == ")");
        is_found
    })
}

/// The strings that do not start with these atoms, if each is one character; or that lack `x`, for `.*x`.
fn complement(atoms: &[&str]) -> Option<String> {
    let other_than = |atom: &&str| match atom.strip_prefix('\\') {
        Some(kind) if "dDsSwW".contains(kind) || !kind.starts_with(char::is_alphanumeric) => Some(format!("[^{atom}]")),
        None if atom.starts_with('[') => Some(format!("[^{atom}]")),
        None if !"^$.|?*+(){}".contains(atom) => Some(format!("[^{}]", regex_syntax::escape(atom))),
        _ => None,
    };
    if let [".", "*", atom] = atoms {
        return Some(format!("^{}*$", other_than(atom)?));
    }
    let parting = |(count, atom)| Some(format!("{}(?:{}(?s:.*))?", atoms[..count].concat(), other_than(atom)?));
    let is_short = (1..=MAX_EXCLUDED_ATOMS).contains(&atoms.len());
    let options: Vec<String> = is_short.then(|| atoms.iter().enumerate().map(parting).collect::<Option<_>>())??;
    Some(format!("^(?:{})$", options.join("|")))
}
