//! What people have in place of a model file, and what they should do next.

use std::fs;
use std::path::Path;

use super::Gguf;
use crate::error::error;
use crate::{Error, Result};

/// Longer than any server's refusal.
const SHORT_TEXT: usize = 300;
const LONGEST_NORM: usize = 1 << 20;

/// Says what a file that starts with these bytes, and not with the magic number, really is.
pub(super) fn not_gguf(start: &[u8]) -> String {
    let starts_with_any = |magics: &[&[u8]]| magics.iter().any(|magic| start.starts_with(magic));
    let (what, next_step) = if start.get(6..10) == Some(b"\0\0{\"") {
        ("a safetensors checkpoint", "run `strata-setup convert` on its folder")
    } else if starts_with_any(&[b"PK\x03\x04", b"\x1F\x8B", b"\x28\xB5\x2F\xFD", b"7z\xBC\xAF"]) {
        ("an archive or a PyTorch checkpoint", "unpack it, or download the model as GGUF")
    } else if starts_with_any(&[b"lmgg", b"fmgg", b"tjgg"]) {
        ("a model in the format before GGUF", "download a newer file")
    } else {
        let unknown =
            "this is not a GGUF file: it does not start with the bytes `GGUF`; give the path of a .gguf model";
        return failed_download(start, "a GGUF file").unwrap_or(unknown.into());
    };
    format!("this is {what}, not a GGUF file; {next_step}")
}

/// Says what a download has left in place of the `wanted` file, if it starts with such bytes.
pub fn failed_download(start: &[u8], wanted: &str) -> Option<String> {
    let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii();
    let (what, next_step) = if text.starts_with(b"version https://git-lfs") {
        ("a Git LFS pointer", "run `git lfs pull` or download the file itself")
    } else if text.starts_with(b"<") {
        ("an HTML page", "download the file itself rather than the page that shows it")
    } else if start.iter().take(SHORT_TEXT).all(|&byte| byte == 0) {
        ("empty space for a download that has not finished", "let it finish, or start it again")
    } else {
        let text = str::from_utf8(text).ok().filter(|text| text.len() <= SHORT_TEXT)?;
        (&*format!("the text {text:?}"), "if a server sent that, correct the address or log in, and download it again")
    };
    Some(format!("this is {what}, not {wanted}; {next_step}"))
}

/// Refuses the GGUF files that are published beside a model, and are none.
pub fn check_is_model(gguf: &Gguf) -> Result<()> {
    let has_tensor = |part| gguf.tensor_names().any(|name| name.contains(part));
    let [kind, architecture] = ["general.type", "general.architecture"].map(|key| gguf.get::<String>(key));
    let what = match (kind?.as_deref(), architecture?.as_deref()) {
        (Some("adapter"), _) => "an adapter; give it as `lora`, beside its model",
        (Some("imatrix"), _) => "an importance matrix for quantising; give the model's own file",
        (Some("mmproj"), _) | (_, Some("clip")) => "a vision encoder; give it as `mmproj`, beside its model",
        _ if !has_tensor("") => "a header with no weights; give the model's own file",
        _ if has_tensor(".nextn.") && !has_tensor("blk.0.") => "only a draft head; give it as `mtp`, beside its model",
        _ => return Ok(()),
    };
    Err(error!(File, "{}: this is {what}", gguf.path().display()))
}

/// Some downloaders give a file its whole length at once. No trained norm is all zeros, and each layer has some.
pub fn unfinished_download(gguf: &Gguf) -> Option<String> {
    gguf.tensor_names().filter(|name| name.ends_with("_norm.weight")).find_map(|name| {
        let rows = gguf.tensor(name).ok()??.rows;
        let mut bytes = vec![0; Some(rows.row_bytes()).filter(|bytes| (1..=LONGEST_NORM).contains(bytes))?];
        rows.read(0, &mut bytes).ok()?;
        let path = rows.shard.path.display();
        let warning = || format!("{path}: tensor {name} is all zeros, as after a download that has not finished");
        bytes.iter().all(|&byte| byte == 0).then(warning)
    })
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
