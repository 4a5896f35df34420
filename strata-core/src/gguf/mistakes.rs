//! What people have in place of a model file, and what they should do next.

use std::fs;
use std::path::Path;

use crate::Error;
use crate::error::error;

/// Longer than any server's refusal.
const SHORT_TEXT: usize = 300;

/// Says what a file that starts with these bytes, and not with the magic number, really is.
pub(super) fn identify(start: &[u8]) -> String {
    let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii();
    let starts_with_any = |magics: &[&[u8]]| magics.iter().any(|magic| start.starts_with(magic));
    let (what, next_step) = if text.starts_with(b"version https://git-lfs") {
        ("a Git LFS pointer", "run `git lfs pull` or download the file itself")
    } else if start.get(6..10) == Some(b"\0\0{\"") {
        ("a safetensors checkpoint", "run `strata-setup convert` on its folder")
    } else if text.starts_with(b"<") {
        ("an HTML page", "download the file itself rather than the page that shows it")
    } else if starts_with_any(&[b"PK\x03\x04", b"\x1F\x8B", b"\x28\xB5\x2F\xFD", b"7z\xBC\xAF"]) {
        ("an archive or a PyTorch checkpoint", "unpack it, or download the model as GGUF")
    } else if starts_with_any(&[b"lmgg", b"fmgg", b"tjgg"]) {
        ("a model in the format before GGUF", "download a newer file")
    } else if start.iter().take(SHORT_TEXT).all(|&byte| byte == 0) {
        ("empty space for a download that has not finished", "let it finish, or start it again")
    } else if let Some(text) = str::from_utf8(text).ok().filter(|text| text.len() <= SHORT_TEXT) {
        (&*format!("the text {text:?}"), "if a server sent that, correct the address or log in, and download it again")
    } else {
        return "this is not a GGUF file: it does not start with the bytes `GGUF`; give the path of a .gguf model"
            .into();
    };
    format!("this is {what}, not a GGUF file; {next_step}")
}

/// The cause of a failure to read `path`, where the path tells more than the bytes do.
pub(super) fn in_path(path: &Path) -> Option<Error> {
    if let Ok(target) = fs::read_link(path)
        && !path.exists()
    {
        return Some(error!(File, "this is a link to {}, which is gone; link it again", target.display()));
    }
    // As in `model.gguf.part1of3`.
    let (_, count) = path.extension()?.to_str()?.strip_prefix("part")?.split_once("of")?;
    path.is_file().then(|| error!(File, "this is one of {count} pieces of a file; join them in order with `cat`"))
}
