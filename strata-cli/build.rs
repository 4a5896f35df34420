//! Lists the chat page's files for `serve/page.rs`. They are served as they are written, so nothing builds them.

use std::path::{MAIN_SEPARATOR, Path};
use std::{env, fs, io};

use walkdir::WalkDir;

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=page");
    let page = env::current_dir()?.join("page");
    let mut entries = String::new();
    for entry in WalkDir::new(&page).sort_by_file_name() {
        let path = entry?.into_path();
        let media_type = match path.extension().and_then(|extension| extension.to_str()) {
            Some("html") => "text/html; charset=utf-8",
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("txt") => "text/plain; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => continue,
        };
        let name =
            path.strip_prefix(&page).expect("the walk starts there").display().to_string().replace(MAIN_SEPARATOR, "/");
        entries += &format!("File {{ name: {name:?}, media_type: {media_type:?}, text: include_str!({path:?}) }},\n");
    }
    let folder = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    fs::write(Path::new(&folder).join("page.rs"), format!("&[\n{entries}]"))
}
