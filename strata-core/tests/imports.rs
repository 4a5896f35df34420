//! Keeps the order of the modules that `docs/architecture.md` gives. Tests may import anything.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// Each line may import only the lines below it.
const ORDER: &[&[&str]] = &[
    &["protocol"],
    &["engine"],
    &["decode", "convert", "files"],
    &["prefill"],
    &["model"],
    &["cpu", "gpu"],
    &["experts"],
    &["backend", "text"],
    &["chat", "gguf"],
    &["quant", "config", "pool", "images"],
    &["os", "input"],
    &["error", "log"],
];

/// Names from the crate's root down.
type ModulePath = Vec<String>;

/// The code of each module that has a file, without comments and tests.
struct Modules(BTreeMap<ModulePath, String>);

impl Modules {
    fn read(root: &Path) -> Self {
        let mut modules = Self(BTreeMap::new());
        modules.add(Vec::new(), &root.join("lib.rs"), root);
        modules
    }

    fn add(&mut self, module: ModulePath, file: &Path, folder: &Path) {
        let code = without_tests(&fs::read_to_string(file).unwrap());
        for name in code.lines().filter_map(|line| line.split_once("mod ")?.1.strip_suffix(';')) {
            let folder = folder.join(name);
            let file = Some(folder.join("mod.rs")).filter(|file| file.exists()).unwrap_or(folder.with_extension("rs"));
            self.add([&module[..], &[name.to_owned()]].concat(), &file, &folder);
        }
        self.0.insert(module, code);
    }

    /// The module that defines what `path` names in `module`, if it is one of this crate's.
    fn resolve(&self, module: &[String], path: &[String]) -> Option<ModulePath> {
        let Some((name, rest)) = path.split_first() else { return Some(module.to_vec()) };
        let child = [module, &path[..1]].concat();
        match name.as_str() {
            "crate" => self.resolve(&[], rest),
            "super" => self.resolve(&module[..module.len() - 1], rest),
            "self" => self.resolve(module, rest),
            _ if self.0.contains_key(&child) => self.resolve(&child, rest),
            _ => self.definition(module, name).or(Some(module.to_vec())),
        }
    }

    /// Follows the `use` lines through which `module` has `name`.
    fn definition(&self, module: &[String], name: &str) -> Option<ModulePath> {
        let defines = |module: &ModulePath| {
            let words: Vec<_> = self.0[module].split(|letter| !is_word(letter)).collect();
            let kinds = ["struct", "enum", "trait", "type", "const", "fn"];
            words.windows(2).any(|pair| kinds.contains(&pair[0]) && pair[1] == name)
        };
        self.paths(module, true).into_iter().find_map(|path| match path.last()?.as_str() {
            "*" => self.resolve(module, &path[..path.len() - 1]).filter(defines),
            last if last == name && path.len() > 1 => self.resolve(module, &path),
            _ => None,
        })
    }

    /// The paths into this crate that a module's code spells out, or only those in its `use` lines.
    fn paths(&self, module: &[String], only_uses: bool) -> Vec<ModulePath> {
        let code = &self.0[module];
        let mut paths = Vec::new();
        for (end, _) in code.match_indices("::") {
            let before = code[..end].trim_end_matches(is_word);
            let first = &code[before.len()..end];
            let is_child = || self.0.contains_key(&[module, &[first.to_owned()]].concat());
            let is_ours = ["crate", "super", "self"].contains(&first) || is_child();
            if is_ours && !before.ends_with(':') && (before.ends_with("use ") || !only_uses) {
                expand(&mut &code[before.len()..], Vec::new(), &mut paths);
            }
        }
        paths
    }

    /// Every pair of modules with one parent of which the first, or a module inside it, imports from the second.
    fn sibling_imports(&self) -> BTreeSet<(ModulePath, ModulePath)> {
        let imports = self.0.keys().flat_map(|from| {
            self.paths(from, false).into_iter().filter_map(move |path| {
                let to = self.resolve(from, &path)?;
                let depth = from.iter().zip(&to).position(|(a, b)| a != b)?;
                Some((from[..=depth].to_vec(), to[..=depth].to_vec()))
            })
        });
        imports.collect()
    }

    /// The imports between siblings that are part of a circle.
    fn circles(&self) -> Vec<String> {
        let mut imports = self.sibling_imports();
        loop {
            let all = imports.clone();
            imports.retain(|(from, to)| all.iter().any(|next| next.0 == *to) && all.iter().any(|last| last.1 == *from));
            if imports.len() == all.len() {
                return imports.iter().map(|(from, to)| format!("{} -> {}", from.join("::"), to.join("::"))).collect();
            }
        }
    }
}

fn is_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// Drops comments and the outermost items under `#[cfg(test)]`. It counts on rustfmt's layout.
fn without_tests(source: &str) -> String {
    let mut lines = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let mut code = String::new();
    while let Some(line) = lines.next() {
        if line == "#[cfg(test)]" {
            lines.find(|line| !line.starts_with(' ') && line.ends_with([';', '}']));
        } else {
            code.extend([line, "\n"]);
        }
    }
    code
}

/// Takes a tree such as `a::{b, c::*}` from the front of `text`, and adds each of its paths after `prefix`.
fn expand(text: &mut &str, mut prefix: ModulePath, paths: &mut Vec<ModulePath>) {
    if let Some(inside) = text.strip_prefix('{') {
        *text = inside.trim_start();
        while !text.starts_with('}') {
            expand(text, prefix.clone(), paths);
            *text = text[text.find([',', '}']).unwrap()..].trim_start_matches(',').trim_start();
        }
        *text = &text[1..];
        return;
    }
    let (name, rest) = text.split_at(text.find(|letter| !is_word(letter) && letter != '*').unwrap());
    prefix.push(name.to_owned());
    *text = rest.strip_prefix("::").unwrap_or(rest);
    if rest.starts_with("::") { expand(text, prefix, paths) } else { paths.push(prefix) }
}

fn core() -> Modules {
    Modules::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"))
}

#[test]
fn a_module_imports_only_those_below_it() {
    let line = |name: &str| {
        ORDER.iter().position(|line| line.contains(&name)).unwrap_or_else(|| panic!("{name} has no place in the order"))
    };
    let mut upward = core().sibling_imports();
    upward.retain(|(from, to)| from.len() == 1 && line(&from[0]) >= line(&to[0]));
    assert!(upward.is_empty(), "{upward:?}");
}

#[test]
fn no_siblings_import_each_other_in_a_circle() {
    let circles = core().circles();
    assert!(circles.is_empty(), "{circles:#?}");
}

#[test]
fn a_circle_is_found_through_a_parents_exports_but_not_in_tests() {
    let folder = tempfile::tempdir().unwrap();
    for (file, source) in [
        ("lib.rs", "mod a;\nmod b;\nmod c;\nmod d;\npub use a::*;\npub use self::c::C;\n"),
        ("a.rs", "use super::{\n    b::{self, B},\n    d,\n};\npub struct A;\n"),
        ("b.rs", "pub struct B(crate::C);\n"),
        ("c.rs", "use crate::A;\npub struct C;\n"),
        ("d.rs", "// crate::A\n#[cfg(test)]\nmod tests {\n    use crate::A;\n}\n"),
    ] {
        fs::write(folder.path().join(file), source).unwrap();
    }
    assert_eq!(Modules::read(folder.path()).circles(), ["a -> b", "b -> c", "c -> a"]);
}

#[test]
fn only_os_folders_know_the_system() {
    let crates = ["strata-core", "strata-capi", "strata-cli", "installer"];
    for root in crates.map(|name| strata_sim::repository().join(name).join("src")) {
        let mut modules = Modules(BTreeMap::new());
        let top = ["lib.rs", "main.rs"].map(|name| root.join(name)).into_iter().find(|file| file.exists());
        modules.add(Vec::new(), &top.unwrap(), &root);
        for (module, code) in modules.0.iter().filter(|(module, _)| module.first().is_none_or(|name| name != "os")) {
            let words = [
                "cfg(unix)",
                "cfg(windows)",
                "cfg!(unix)",
                "cfg!(windows)",
                "target_os",
                "std::os::",
                "rustix",
                "libc::",
                "windows_sys",
            ];
            let found = Vec::from_iter(words.into_iter().filter(|word| code.contains(word)));
            assert!(found.is_empty(), "{module:?} in {} has {found:?}", root.display());
        }
    }
}
