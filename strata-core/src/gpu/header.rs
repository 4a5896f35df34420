//! Tests that the kernels' copy of `args.rs` is current. `UPDATE_HEADERS=1` rewrites it.

const PREAMBLE: &str = "// Generated from strata-core/src/gpu/args.rs by the test in header.rs beside it. Do not edit.
#pragma once
#include \"../portable.h\"

template <class T> using Ptr = T*;";

/// Rust's names for what cbindgen takes from C's standard headers, which kernels do without.
const TYPES: [(&str, &str); 8] = [
    ("uintptr_t", "int"),
    ("uint8_t", "u8"),
    ("int8_t", "i8"),
    ("uint16_t", "u16"),
    ("uint32_t", "u32"),
    ("int32_t", "int"),
    ("uint64_t", "u64"),
    ("int64_t", "i64"),
];

#[test]
fn the_kernels_header_is_current() {
    let root = strata_sim::repository();
    let source = root.join("strata-core/src/gpu/args.rs");
    let mut config = cbindgen::Config::default();
    (config.header, config.no_includes) = (Some(PREAMBLE.into()), true);
    config.layout.aligned_n = Some("alignas".into());
    let text = std::fs::read_to_string(&source).unwrap();
    let structs = text.lines().filter_map(|line| line.strip_prefix("pub struct ")?.strip_suffix(" {"));
    config.export.include = structs.map(String::from).collect();

    let mut bytes = Vec::new();
    cbindgen::Builder::new().with_config(config).with_src(source).generate().unwrap().write(&mut bytes);
    let header = TYPES.iter().fold(String::from_utf8(bytes).unwrap(), |header, (c, ours)| header.replace(c, ours));
    let path = root.join("kernels/common/args.h");
    if std::env::var_os("UPDATE_HEADERS").is_some() {
        std::fs::write(&path, &header).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == header, "run this test with UPDATE_HEADERS=1");
}
