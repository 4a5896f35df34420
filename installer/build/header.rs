//! Makes Rust of `include/strata.h`: its enums, a type for each function and callback, and its structs as opaque types.
//! bindgen could too, but then nobody could build Strata without libclang.

use std::fmt::Write;

pub fn translate(header: &str) -> Result<String, std::fmt::Error> {
    let is_code = |line: &&str| !line.trim_start().starts_with(['/', '*', '#']) && !line.starts_with("extern");
    let code = Vec::from_iter(header.lines().filter(is_code)).join(" ");
    let mut rust = String::new();
    for statement in code.split(';').map(str::trim) {
        let words: Vec<_> = statement.split([' ', ',']).filter(|word| !word.is_empty()).collect();
        if let Some((head, parameters)) = statement.strip_suffix(')').and_then(|rest| rest.rsplit_once('(')) {
            let head = head.trim_start_matches("typedef ").replace("(*", "");
            let (result, name) = declaration(head.trim_end_matches(')'));
            let parameters = parameters.split(',').filter(|&parameter| parameter != "void");
            let parameters = Vec::from_iter(parameters.map(|parameter| declaration(parameter).0)).join(", ");
            let result = if result == "c_void" { String::new() } else { format!(" -> {result}") };
            writeln!(rust, "pub type {name} = unsafe extern \"C\" fn({parameters}){result};")?;
        } else if let ["typedef", "enum", "{", ref variants @ .., "}", name] = words[..] {
            writeln!(rust, "pub type {name} = c_int;")?;
            for [variant, _, number] in variants.as_chunks().0 {
                writeln!(rust, "pub const {}: {name} = {number};", variant.trim_start_matches("STRATA_"))?;
            }
        } else if let ["typedef", "struct", _, name] | ["}", name] = words[..] {
            writeln!(rust, "#[repr(C)] pub struct {name}([u8; 0]);")?;
        }
    }
    Ok(rust)
}

/// The Rust type and the name of a declaration such as `const char *const *names`.
fn declaration(text: &str) -> (String, &str) {
    let (kind, name) = text.split_at(text.rfind([' ', '*']).map_or(0, |last| last + 1));
    (rust_type(kind.trim()), name)
}

fn rust_type(kind: &str) -> String {
    if let Some(target) = kind.trim_end_matches("const").strip_suffix('*').map(str::trim) {
        let is_constant = if target.contains('*') { target.ends_with("const") } else { target.starts_with("const ") };
        return format!("*{} {}", if is_constant { "const" } else { "mut" }, rust_type(target));
    }
    match kind.trim_start_matches("const ") {
        "size_t" => "usize".into(),
        name @ ("char" | "float" | "int" | "void") => format!("c_{name}"),
        name => name.replace("uint", "u").trim_end_matches("_t").into(),
    }
}
