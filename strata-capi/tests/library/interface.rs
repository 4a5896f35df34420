//! The header and the exported symbols, now and against the first release.

use std::collections::BTreeSet;
use std::process::Command;
use std::{env, fs};

use crate::prefix::{Linking, MODEL, PREFIX, build, command, compiler, pkg_config, repository, run, stdout};

fn read(path: &str) -> String {
    fs::read_to_string(repository(path)).unwrap()
}

#[test]
fn the_header_is_current() {
    let config = cbindgen::Config::from_file(repository("strata-capi/cbindgen.toml")).unwrap();
    let pointers: Vec<String> = config.export.rename.values().cloned().collect();
    let builder = cbindgen::Builder::new().with_config(config).with_src(repository("strata-capi/src/lib.rs"));
    let mut header = Vec::new();
    builder.generate().unwrap().write(&mut header);
    let close_up = |header: String, pointer: &String| header.replace(&format!("{pointer} "), pointer);
    let header = pointers.iter().fold(String::from_utf8(header).unwrap(), close_up);
    if env::var_os("UPDATE_HEADERS").is_some() {
        fs::write(repository("include/strata.h"), &header).unwrap();
    }
    assert!(header == read("include/strata.h"), "include/strata.h is stale; rerun this with UPDATE_HEADERS=1");
}

#[test]
fn the_headers_stand_alone_under_strict_warnings() {
    for header in ["include/strata.h", "include/strata.hpp"] {
        run(compiler(&repository(header)).args(["-fsyntax-only", "-Wconversion", "-Wshadow", "-Wundef"]));
    }
}

#[test]
fn the_version_is_the_package_s() {
    use strata_capi::{STRATA_VERSION_MAJOR as MAJOR, STRATA_VERSION_MINOR as MINOR, STRATA_VERSION_PATCH as PATCH};
    assert_eq!(pkg_config(&["--modversion"]), [format!("{MAJOR}.{MINOR}.{PATCH}")]);
    let dynamic_section = stdout(Command::new("readelf").arg("-d").arg(PREFIX.join("lib/libstrata.so")));
    assert!(dynamic_section.contains(&format!("[libstrata.so.{MAJOR}]")), "{dynamic_section}");
}

#[test]
fn both_libraries_show_the_listed_symbols_and_no_others() {
    let listed = read("strata-capi/abi/exports.txt");
    for (library, option) in [("lib/libstrata.so", "--dynamic"), ("lib/libstrata.a", "--extern-only")] {
        let symbols = stdout(Command::new("nm").args(["--defined-only", "-j", option]).arg(PREFIX.join(library)));
        let symbols = symbols.lines().filter(|line| !line.is_empty() && !line.ends_with(':'));
        assert_eq!(BTreeSet::from_iter(symbols), BTreeSet::from_iter(listed.lines()), "{library}");
    }
}

#[test]
fn every_function_is_given_bad_arguments() {
    let program = read("strata-capi/tests/c/arguments.cpp");
    for name in read("strata-capi/abi/exports.txt").lines() {
        assert!([",", "("].iter().any(|after| program.contains(&format!("{name}{after}"))), "{name}");
    }
}

/// A header's declarations without comments or white space.
fn declarations(header: &str) -> Vec<String> {
    let code = stdout(compiler(&repository(header)).args(["-E", "-P"]));
    let mut depth = 0;
    let ends_one = |character| {
        depth += i32::from(character == '{') - i32::from(character == '}');
        depth == 0 && character == ';'
    };
    code.split(ends_one).map(|declaration| declaration.split_whitespace().collect()).collect()
}

#[test]
fn the_header_has_only_grown_since_the_first_release() {
    let present = declarations("include/strata.h");
    for old in declarations("strata-capi/abi/strata.h") {
        // Structs and enums may grow at their ends.
        let (start, end) = old.split_at(old.rfind('}').unwrap_or(old.len()));
        assert!(present.iter().any(|new| new.starts_with(start) && new.ends_with(end)), "this has changed: {old}");
    }
}

#[test]
fn the_first_release_s_client_still_works() {
    let frozen = format!("-I{}", repository("strata-capi/abi").display());
    for options in [&[frozen.as_str()][..], &[]] {
        let client = build("strata-capi/abi/client.c", Linking::Shared, options);
        let request = r#"{"prompt": [1, 2, 3], "regex": "Still here"}"#;
        assert_eq!(stdout(command(&client).arg(&*MODEL).arg(request)), "Still here [3 prompt tokens]");
        let refused = command(&client).args(["missing.gguf", request]).output().unwrap();
        assert!(refused.status.code() == Some(4) && String::from_utf8_lossy(&refused.stderr).contains("missing.gguf"));
    }
}
